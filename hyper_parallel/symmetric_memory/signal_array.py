"""Counters through which ranks tell each other that data is ready."""

from __future__ import annotations

from hyper_parallel.symmetric_memory.checks import rank_in, signal_value, within
from hyper_parallel.symmetric_memory.heap import Heap
from hyper_parallel.symmetric_memory.host import COMPARISONS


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
