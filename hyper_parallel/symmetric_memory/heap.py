"""What a device type provides for symmetric memory. Ranks are indices into the group, and arguments are checked."""

from __future__ import annotations

from typing import Protocol

from hyper_parallel.platform.api import Shape, Tensor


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
