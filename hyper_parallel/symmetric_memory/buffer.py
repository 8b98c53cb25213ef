"""What every rank can reach of every other: a tensor, and the counters that say when its data is ready."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from typing import Literal, Protocol

from hyper_parallel.platform import Group, Memory, Shape, Tensor, get_platform, memory
from hyper_parallel.platform.api import DTypeLike
from hyper_parallel.platform.common.comm import as_group
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.symmetric_memory.heap import COMPARISONS, Heap, HostHeap, SoloHeap
from hyper_parallel.transport.mailbox import HIGHEST, LOWEST

MOST_SIGNALS = 1 << 20


def within(value: int, lowest: int, highest: int, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a whole number, not {value!r}.") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{what} must be from {lowest} to {highest}, not {number}.")
    return number


def rank_in(rank: int, size: int) -> int:
    return within(rank, 0, size - 1, "The rank (a position in the mesh)")


def signal_value(value: int) -> int:
    return within(value, LOWEST, HIGHEST, "A signal's value")


class Signals:
    """64-bit integers on each rank, zero at first. Any rank may change them; their owner reads and waits.

    A rank that sees a change also sees all that its sender wrote to symmetric buffers before making it.
    """

    def __init__(self, heap: Heap, count: int) -> None:
        self.rank, self.size = heap.rank, heap.size
        self._heap, self._count, self._store = heap, count, heap.signals(count)

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"Signals({self._count}, rank={self.rank} of {self.size})"

    def set(self, rank: int, value: int = 1, *, index: int = 0) -> None:
        self._store.change(*self._checked(rank, index, value), add=False)

    def add(self, rank: int, value: int = 1, *, index: int = 0) -> None:
        """Atomic: no addition is lost when several ranks add at once."""
        self._store.change(*self._checked(rank, index, value), add=True)

    def read(self, *, index: int = 0) -> int:
        """This rank's own signal, as it is now."""
        return self._store.read(self._index(index))

    def wait(self, value: int = 1, *, index: int = 0, comparison: str = ">=") -> int:
        """Wait until this rank's own signal compares so with `value`, and return it. It is not reset."""
        if comparison not in COMPARISONS:
            raise ValueError(f"Unknown comparison {comparison!r}. Use one of {', '.join(COMPARISONS)}.")
        return self._store.wait(self._index(index), comparison, signal_value(value))

    def _checked(self, rank: int, index: int, value: int) -> tuple[int, int, int]:
        return rank_in(rank, self.size), self._index(index), signal_value(value)

    def _index(self, index: int) -> int:
        return within(index, 0, self._count - 1, "A signal's index")


class SymmetricBuffer:
    """Ranks are positions in the mesh. Only a signal or a barrier orders one rank's access against another's.

    The memory is freed when all ranks have dropped the buffer and its tensors.
    """

    def __init__(self, heap: Heap, memory: Memory, shape: Shape, dtype: str) -> None:
        self.rank, self.size, self.shape, self.dtype = heap.rank, heap.size, shape, dtype
        self._heap = heap
        self._tensors = heap.allocate(shape, dtype)

    def __repr__(self) -> str:
        return f"SymmetricBuffer({self.shape}, {self.dtype!r}, rank={self.rank} of {self.size})"

    @property
    def local(self) -> Tensor:
        """This rank's tensor."""
        return self.peer(self.rank)

    def peer(self, rank: int) -> Tensor:
        """A rank's tensor itself, not a copy."""
        # A new alias each time: on MindSpore, `x += 1` would leave a kept one pointing at other memory.
        return memory.alias(self._tensors[rank_in(rank, self.size)])

    def put(self, rank: int, source: Tensor, *, offset: int = 0) -> None:
        """Copy `source` into a rank's tensor, from flat element `offset` on. `source` is free again on return."""
        if not memory.is_tensor(source):
            raise TypeError(f"put needs a tensor of this process's framework, not {type(source).__name__}.")
        if (dtype := memory.dtype_name(source)) != self.dtype:
            raise TypeError(f"Cannot put {dtype} into a buffer of {self.dtype}. Cast it first.")
        target, start = self.peer(rank), self._start(offset, math.prod(source.shape))
        if memory.storage_key(source) == memory.storage_key(target):
            source = memory.copy(source)  # the ranges may overlap
        memory.write(target, source, start)

    def get(self, rank: int, *, offset: int | None = None, count: int | None = None) -> Tensor:
        """A copy of a rank's tensor. With `offset` or `count`, of that flat range of it."""
        source, total = self.peer(rank), math.prod(self.shape)
        if offset is None and count is None:
            return memory.copy(source)
        offset = 0 if offset is None else offset
        count = total - self._start(offset, 0) if count is None else within(count, 0, total, "The count")
        start = self._start(offset, count)
        if not count:
            return memory.zeros((0,), self.dtype, memory.device_of(source))
        return memory.copy(memory.alias(source, (total,))[start : start + count])

    def put_with_signal(
        self,
        rank: int,
        source: Tensor,
        signals: Signals,
        value: int = 1,
        *,
        offset: int = 0,
        index: int = 0,
        op: Literal["set", "add"] = "set",
    ) -> None:
        """`put`, then change that rank's signal. When it sees the signal, the data is there."""
        if op not in ("set", "add"):
            raise ValueError(f"Unknown signal op {op!r}. Use 'set' or 'add'.")
        if not isinstance(signals, Signals) or signals._heap.ranks != self._heap.ranks:
            raise ValueError("put_with_signal needs signals that were made on the same mesh as the buffer.")
        signals._checked(rank, index, value)  # before anything is written
        self.put(rank, source, offset=offset)
        (signals.add if op == "add" else signals.set)(rank, value, index=index)

    def barrier(self) -> None:
        """Wait for all ranks. Each then sees all that the others wrote before, to any buffer or signal."""
        self._heap.barrier()

    def _start(self, offset: int, count: int) -> int:
        total = math.prod(self.shape)
        start = within(offset, 0, total, "The offset")
        if start + count > total:
            raise ValueError(f"{count} elements from offset {start} do not fit a buffer of shape {self.shape}.")
        return start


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
        group = as_group(get_platform().comm, mesh.get_group(), getattr(mesh, "device_type", "cpu"))
        if group.device_type != "cpu":
            raise ValueError(f"Symmetric memory is for CPU tensors. Use a 'cpu' mesh, not '{group.device_type}'.")
        ranks = group.ranks
    return HostHeap(world, ranks) if len(ranks) > 1 else SoloHeap(ranks)
