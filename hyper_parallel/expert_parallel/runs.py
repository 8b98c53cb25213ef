"""Moves of whole runs of rows. The host knows only the runs' sizes, and the device works out each row's place."""

from __future__ import annotations

from functools import partial

import numpy as np

from hyper_parallel.platform import Tensor, memory, ops
from hyper_parallel.platform.common.collectives import LinearMap
from hyper_parallel.transport.arrays import Array


def selected(rows: Tensor, indices: Tensor) -> Tensor:
    return ops.index_select(rows, 0, indices)


def no_rows(rows: Tensor) -> Tensor:
    """None of them, but still in the graph."""
    return selected(rows, memory.zeros((0,), "int64", memory.device_of(rows)))


def permuting(order: Tensor, inverse: Tensor) -> LinearMap:
    """Its backward is a selection too. The framework's would be a scatter: slower, and on a GPU not repeatable."""
    return LinearMap(partial(selected, indices=order), partial(selected, indices=inverse))


def starts_of(sizes: Array) -> Array:
    """For runs that lie end to end, in row-major order."""
    starts: Array = sizes.cumsum().reshape(sizes.shape) - sizes
    return starts


def by_column(sizes: Array, device: str) -> tuple[Tensor, Tensor] | None:
    """For runs in row-major order: the order that puts them column by column, and its inverse. None if they are."""
    before, after = starts_of(sizes), starts_of(sizes.T).T
    if not (sizes * (before != after)).any():
        return None
    return places(before.T, sizes.T, device), places(after, sizes, device)


def places(starts: Array, sizes: Array, device: str) -> Tensor:
    """For each run in turn, its size in numbers from its start on."""
    sizes = sizes.ravel()
    ends = sizes.cumsum()
    shifts = starts.ravel() + sizes - ends
    if device == "cpu":
        return memory.host_tensor(np.repeat(shifts, sizes) + np.arange(ends[-1]))
    table, numbers = memory.from_numpy(np.stack([ends, shifts]), device), memory.arange(0, int(ends[-1]), device)
    return numbers + selected(table[1], ops.searchsorted(table[0], numbers))
