"""Keeps the values that a deferred parameter was given, without keeping their memory."""

from __future__ import annotations

import functools
import shutil
import tempfile
import weakref
from collections.abc import Callable

import numpy as np

from hyper_parallel.transport.arrays import Array

SMALL = 1 << 18  # bytes that may as well stay in memory
_SPARE_DISK = 4 << 30


class _Scratch:
    """One unnamed file for all, since a model may have more weights than a process may have open files."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        _open.add(self)

    def write(self, values: Array) -> Callable[[], Array]:
        start = self._file.seek(0, 2)
        self._file.write(values.view(np.uint8).data)
        return functools.partial(self._read, start, values.size, values.dtype)

    def _read(self, start: int, count: int, dtype: np.dtype[np.generic]) -> Array:
        values = np.empty(count, dtype)
        self._file.seek(start)
        self._file.readinto(values.view(np.uint8).data)
        return values


_open: weakref.WeakSet[_Scratch] = weakref.WeakSet()


def set_aside(values: Array) -> Callable[[], Array]:
    """A function that gives the present values of a flat, contiguous array."""
    if values.nbytes <= SMALL:
        return values.copy().copy
    if (values == values[0]).all():
        return functools.partial(np.full, values.shape, values[0], values.dtype)
    if shutil.disk_usage(tempfile.gettempdir()).free < values.nbytes + _SPARE_DISK:
        return values.copy().copy
    return (next(iter(_open), None) or _Scratch()).write(values)
