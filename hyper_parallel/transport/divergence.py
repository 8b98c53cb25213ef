"""Compares what the ranks of each group say they are doing, and words the failure when they disagree."""

from __future__ import annotations

from typing import NamedTuple

from hyper_parallel.transport.clock import awake
from hyper_parallel.transport.rank_sets import unpack
from hyper_parallel.transport.wire import name_ranks

Step = tuple[str, int]  # what a rank is doing, and a digest of the sizes and dtypes involved

_RULE = (
    "Every rank must enter sharded modules, and call collectives, in the same order. Shard their parent instead, "
    "or run this part inside `with gathered(model):`. If the model skips layers at random, turn layerdrop off."
)


class Failure(NamedTuple):
    kind: str  # divergence, timeout or lost
    text: str


class Overdue(NamedTuple):
    """A wait that has run out."""

    rank: int
    doing: str
    peers: str  # packed


class Stall(NamedTuple):
    """A group in which some ranks have taken a step and others not."""

    group: str  # packed
    ahead: list[int]
    behind: list[int]


class _History:
    """The steps of one group that some of its ranks have reported and others not yet."""

    def __init__(self, group: str) -> None:
        self.reported = dict.fromkeys(unpack(group), 0)
        self.first = 0
        self.steps: list[Step] = []
        self.moved_at = awake()
        self._ranks_at = {0: len(self.reported)}  # by their count of steps, so that a report costs no search

    def leader(self) -> int:
        return max(self.reported, key=self.reported.__getitem__)

    def behind(self) -> list[int]:
        return [rank for rank, count in self.reported.items() if count == self.first]

    def advance(self, rank: int, count: int) -> None:
        """Count the rank's new steps, and forget those that all have now reported."""
        before = self.reported[rank]
        self.reported[rank] += count
        self._ranks_at[before + count] = self._ranks_at.get(before + count, 0) + 1
        self._ranks_at[before] -= 1
        if not self._ranks_at[before]:
            del self._ranks_at[before]
            if before == self.first:
                self.first, self.moved_at = min(self._ranks_at), awake()
                del self.steps[: self.first - before]


class DivergenceDetector:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._histories: dict[str, _History] = {}
        self._open: dict[str, _History] = {}  # those with steps
        self.finished: set[int] = set()

    def report(self, rank: int, group: str, steps: list[Step]) -> Failure | None:
        history = self._histories.get(group) or self._histories.setdefault(group, _History(group))
        start = history.reported[rank] - history.first
        known = history.steps[start : start + len(steps)]
        for ours, theirs in zip(steps, known):
            if ours != theirs:
                return _divergence(*sorted([(rank, ours), (history.leader(), theirs)]))
        if not history.steps:
            history.moved_at, self._open[group] = awake(), history
        history.steps += steps[len(known) :]
        history.advance(rank, len(steps))
        if not history.steps:
            del self._open[group]
        return None

    def deserted(self) -> Failure | None:
        """Look for ranks that wait for one that has finished."""
        for history in self._open.values() if self.finished else ():
            if gone := [rank for rank in history.behind() if rank in self.finished]:
                waiter, doing = history.leader(), history.steps[0][0]
                return Failure("divergence", f"rank {waiter} is {doing} but {name_ranks(gone)} finished. {_RULE}")
        return None

    def overdue(self) -> Overdue | None:
        before = awake() - self._timeout
        for group, history in self._open.items():
            if history.moved_at < before:
                return Overdue(history.leader(), history.steps[0][0], group)
        return None

    def stalls(self) -> list[Stall]:
        before = awake() - long_wait(self._timeout)
        return [
            Stall(group, [rank for rank, count in history.reported.items() if count > history.first], history.behind())
            for group, history in self._open.items()
            if history.moved_at < before
        ]


def long_wait(timeout: float) -> float:
    """A rank that has waited for less is getting on."""
    return min(1.0, timeout / 4)


def _divergence(first: tuple[int, Step], second: tuple[int, Step]) -> Failure:
    (rank, (doing, _)), (other, (other_doing, _)) = first, second
    if doing == other_doing:
        text = f"ranks {rank} and {other} are both {doing}, but with different sizes or dtypes. They must be equal."
    else:
        text = f"rank {rank} is {doing} but rank {other} is {other_doing}. {_RULE}"
    return Failure("divergence", text)
