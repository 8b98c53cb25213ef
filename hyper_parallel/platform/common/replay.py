"""What code inside a recomputed block may ask: such a block runs in forward, and is replayed in backward."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

V = TypeVar("V")


class Pass(Protocol):
    """One run of a recomputed block."""

    @property
    def replaying(self) -> bool: ...

    def remembered(self, make: Callable[[], V]) -> V: ...

    def saved(self, tensor: V) -> Callable[[], V]: ...


class _Current(threading.local):
    run: Pass | None = None


_current = _Current()


def is_replaying() -> bool:
    """Whether this forward repeats an earlier one. Skip side effects then, but run the same ops and collectives."""
    return _current.run is not None and _current.run.replaying


def remembered(make: Callable[[], V]) -> V:
    """`make()`, or in a replay what it gave at this point of the first forward. For seeds and counters."""
    return make() if _current.run is None else _current.run.remembered(make)


def saved(tensor: V) -> Callable[[], V]:
    """Keep a tensor with no history for a custom node's backward, which calls the result once to get it.

    A recomputed block drops the tensor and computes it again; one stored on the node itself would stay in memory.
    """
    return (lambda: tensor) if _current.run is None else _current.run.saved(tensor)


def current_pass() -> Pass | None:
    return _current.run


@contextlib.contextmanager
def running(run: Pass | None) -> Iterator[None]:
    outer, _current.run = _current.run, run
    try:
        yield
    finally:
        _current.run = outer
