"""Reuses large host buffers, because the page faults of a fresh one cost more than filling it."""

from __future__ import annotations

import math
import mmap
import time
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from hyper_parallel.transport.arrays import Array, DType

SMALLEST_LOAN = 1 << 16  # malloc already reuses anything smaller
_ALIGNMENT = 64
_IDLE_SECONDS = 5.0


class BufferPool:
    """Lends memory that comes back by itself when the last array or tensor over it is gone."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)
        self.is_needed = True  # not where malloc keeps its pages: a gradient can then take a freed activation's place
        self._last_taken: dict[int, float] = {}
        self._loans: dict[int, tuple[weakref.ref[Array], mmap.mmap]] = {}

    def take(self, nbytes: int) -> Array:
        """Uninitialised bytes."""
        if nbytes < SMALLEST_LOAN or not self.is_needed:
            return np.empty(nbytes, np.uint8)
        size = size_class(nbytes)
        self._last_taken[size] = time.monotonic()
        try:
            block = self._free[size].pop()
        except IndexError:
            self._drop_idle_sizes()
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        loan: Array = np.frombuffer(block, np.uint8, nbytes)  # numpy makes this the base of every later view
        watcher = weakref.ref(loan, self._give_back)
        self._loans[id(watcher)] = watcher, block
        return loan

    def take_arrays(self, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[DType]) -> list[Array]:
        """Uninitialised, aligned arrays that share one loan."""
        offsets, end = pack_offsets(shapes, dtypes)
        loan = self.take(end)
        return [np.ndarray(shape, dtype, loan, offset) for shape, dtype, offset in zip(shapes, dtypes, offsets)]

    def _give_back(self, watcher: weakref.ref[Array]) -> None:
        _, block = self._loans.pop(id(watcher))
        self._free[len(block)].append(block)

    def _drop_idle_sizes(self) -> None:
        cutoff = time.monotonic() - _IDLE_SECONDS
        for size, taken in list(self._last_taken.items()):
            if taken < cutoff:
                self._free[size].clear()


def size_class(nbytes: int) -> int:
    """Round up to one of eight sizes to an octave, so that buffers of nearly equal sizes serve for each other."""
    step = 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // step) * step


def aligned(nbytes: int) -> int:
    """The room that an array takes beside others. An empty one gets some too, and so an address of its own."""
    return -(-max(1, nbytes) // _ALIGNMENT) * _ALIGNMENT


def pack_offsets(shapes: Sequence[tuple[int, ...]], dtypes: Sequence[DType]) -> tuple[list[int], int]:
    """Where each array starts when they are laid out in one buffer, and that buffer's size, in bytes."""
    offsets, end = [], 0
    for shape, dtype in zip(shapes, dtypes):
        offsets.append(end)
        end += aligned(math.prod(shape) * dtype.itemsize)
    return offsets, end


POOL = BufferPool()
