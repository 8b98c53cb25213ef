"""The calls that all ranks of a mesh make together."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Protocol

from hyper_parallel.platform import Group, memory
from hyper_parallel.platform.api import DTypeLike
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.symmetric_memory.buffer import Signals, SymmetricBuffer, within
from hyper_parallel.symmetric_memory.heap import Heap, HostHeap, SoloHeap

MOST_SIGNALS = 1 << 20


class Mesh(Protocol):
    """A one-dimensional DeviceMesh."""

    def get_group(self) -> Group: ...


def zeros(shape: int | Sequence[int], dtype: DTypeLike = "float32", *, mesh: Mesh | None = None) -> SymmetricBuffer:
    """A zeroed tensor for each rank of `mesh` (default: all ranks). All give the same shape and dtype."""
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    checked, name = tuple(within(size, 0, sys.maxsize, "A size") for size in sizes), memory.dtype_name(dtype)
    return SymmetricBuffer(_heap(mesh), memory, checked, name)


def signals(count: int = 1, *, mesh: Mesh | None = None) -> Signals:
    """`count` signals for each rank of `mesh` (default: all ranks)."""
    count = within(count, 1, MOST_SIGNALS, "The number of signals")
    return Signals(_heap(mesh), count)


def _heap(mesh: Mesh | None) -> Heap:
    if mesh is not None and not hasattr(mesh, "get_group"):
        raise TypeError(f"mesh must be a one-dimensional DeviceMesh, not {type(mesh).__name__}.")
    world = current_world()
    ranks = tuple(range(world.size))
    if mesh is not None:
        group = mesh.get_group()
        if group.device_type != "cpu":
            raise ValueError(f"Symmetric memory is for CPU tensors. Use a 'cpu' mesh, not '{group.device_type}'.")
        ranks = group.ranks
    return HostHeap(world, ranks) if len(ranks) > 1 else SoloHeap(ranks)
