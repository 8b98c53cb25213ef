"""What a device type provides for symmetric memory, and how the CPU does.

Ranks are indices into the group, and arguments are already checked.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from hyper_parallel.errors import CommunicationError
from hyper_parallel.platform import Shape, Tensor, get_platform, memory
from hyper_parallel.transport.arrays import DTYPES
from hyper_parallel.transport.handshake import NoSharedMemory
from hyper_parallel.transport.mailbox import SignalValues
from hyper_parallel.transport.monitor import digest
from hyper_parallel.transport.pool import pack_offsets
from hyper_parallel.transport.world import World

COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
    "<=": operator.le,
    "<": operator.lt,
}


class SignalStore(Protocol):
    def change(self, rank: int, index: int, value: int, *, add: bool) -> None:
        """Atomically, and after this rank's earlier reads and writes of buffers."""

    def read(self, index: int) -> int:
        """One of this rank's own values."""

    def wait(self, index: int, comparison: str, value: int) -> int:
        """Hold back this rank's later work until its own value compares so, and return that value."""


class Heap(Protocol):
    @property
    def ranks(self) -> tuple[int, ...]:
        """Global ranks."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def allocate(self, shape: Shape, dtype: str) -> list[Tensor]:
        """Collective. Each rank's zeroed buffer, as a tensor that this rank can read and write."""

    def signals(self, count: int) -> SignalStore:
        """Collective."""

    def barrier(self) -> None:
        """Collective. Everything that any rank wrote before it is seen by all after it."""


class HostHeap:
    """For two or more ranks."""

    def __init__(self, world: World, ranks: tuple[int, ...]) -> None:
        self.rank, self.size, self.ranks = ranks.index(world.rank), len(ranks), ranks
        self.peers = [rank for rank in ranks if rank != world.rank]
        self._monitor, self._ledger = world.monitor, world.monitor.ledger(ranks)
        try:
            self.mailbox = world.mailbox(ranks)
        except NoSharedMemory as error:
            raise CommunicationError(
                f"Symmetric memory needs ranks on one Linux host, but {error}. Give it a mesh that lies within a host."
            ) from None

    def allocate(self, shape: Shape, dtype: str) -> list[Tensor]:
        doing = "allocating symmetric memory"
        starts, end = pack_offsets([shape] * self.size, [DTYPES[dtype]] * self.size)
        tag = self._ledger.note(doing, digest(repr((shape, dtype))))
        pages = self._monitor.watch(partial(self.mailbox.share, self.ranks, end, tag), doing, self.ranks)
        return [memory.host_tensor(np.ndarray(shape, DTYPES[dtype], pages, start)) for start in starts]

    def signals(self, count: int) -> SignalStore:
        tag = self._ledger.note("allocating signals", count)
        values = self.mailbox.signals[tag] = SignalValues(count)
        self.run(partial(self.mailbox.barrier, self.peers, tag), "allocating signals")
        return HostSignals(self, tag, values)

    def barrier(self) -> None:
        doing = "at a barrier of symmetric memory"
        self.run(partial(self.mailbox.barrier, self.peers, self._ledger.note(doing)), doing)

    def run(self, action: Callable[[], None], doing: str) -> None:
        if self.mailbox.closed:
            raise CommunicationError("This symmetric memory belongs to a process group that was destroyed.")
        get_platform().device.synchronize("cpu")  # a framework may still have ops on the buffers queued
        self._monitor.watch(action, doing, self.ranks)


class HostSignals:
    def __init__(self, heap: HostHeap, tag: int, values: SignalValues) -> None:
        self._heap, self._tag, self._own = heap, tag, values

    def change(self, rank: int, index: int, value: int, *, add: bool) -> None:
        heap = self._heap
        heap.run(partial(heap.mailbox.signal, heap.ranks[rank], self._tag, index, value, add=add), "sending a signal")

    def read(self, index: int) -> int:
        self._heap.run(self._heap.mailbox.read_notes, "reading a signal")
        return self._own.values[index]

    def wait(self, index: int, comparison: str, value: int) -> int:
        holds, values, seen = COMPARISONS[comparison], self._own.values, 0

        def done() -> bool:
            nonlocal seen
            seen = values[index]
            return holds(seen, value)

        doing = f"waiting for signal {index} to be {comparison} {value}"
        self._heap.run(partial(self._heap.mailbox.wait_until, done, self._heap.peers), doing)
        return seen


class SoloHeap:
    """For a group of one."""

    rank, size = 0, 1

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks

    def allocate(self, shape: Shape, dtype: str) -> list[Tensor]:
        return [memory.zeros(shape, dtype, "cpu")]

    def signals(self, count: int) -> SignalStore:
        return SoloSignals(count)

    def barrier(self) -> None:
        pass


class SoloSignals:
    def __init__(self, count: int) -> None:
        self._own = SignalValues(count)

    def change(self, rank: int, index: int, value: int, *, add: bool) -> None:
        self._own.change(index, value, add)

    def read(self, index: int) -> int:
        return self._own.values[index]

    def wait(self, index: int, comparison: str, value: int) -> int:
        if not COMPARISONS[comparison](self.read(index), value):
            raise RuntimeError(
                f"Signal {index} is {self.read(index)}, and there is no other rank to make it {comparison} {value}."
            )
        return self.read(index)
