"""What a host transport provides.

Arrays are flat and contiguous. A call starts the work and returns the function that waits for it; until that has
returned, inputs must not change and outputs hold nothing. Waits may come in any order.

A ``tag`` is the same on all ranks only while they have made the same calls with the same sizes. Calls whose tags
differ must never exchange data: they wait, until the monitor names the divergence and calls ``Transport.abort``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from hyper_parallel.transport.arrays import Array, ReduceOp
from hyper_parallel.transport.plan import GatherPlan, Plan

Wait = Callable[[], None]


class Message(NamedTuple):
    peer: int  # a global rank
    array: Array
    tag: int


class Channel(Protocol):
    """Collectives among two or more ranks. Each call moves several arrays, of any dtypes, as one operation.

    `results` is the bytes that the plan lays the results out in. Pieces come, and reductions run, in the channel's
    order.
    """

    def all_gather(self, plan: GatherPlan, pieces: Sequence[Array], results: Array, tag: int) -> Wait: ...

    def reduce_scatter(
        self, plan: Plan, wholes: Sequence[Array], results: Array, op: ReduceOp, scale: float, tag: int
    ) -> Wait: ...

    def all_reduce(
        self, plan: Plan, inputs: Sequence[Array], results: Array, op: ReduceOp, scale: float, tag: int
    ) -> Wait: ...

    def barrier(self, tag: int) -> None:
        """Return when all ranks have called it. Each then sees what the others wrote to shared memory before."""

    def share(self, nbytes: int, tag: int) -> Array | None:
        """Zeros that all ranks, calling together, see alike; or None at once if this transport shares no memory."""


class Transport(Protocol):
    def channel(self, ranks: tuple[int, ...]) -> Channel:
        """The channel among these global ranks, this one included. Making it needs no other rank."""

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Wait:
        """Point-to-point messages, matched by peer, tag and size."""

    def abort(self) -> None:
        """Called from another thread: make every wait, present and future, raise."""

    def close(self) -> None: ...
