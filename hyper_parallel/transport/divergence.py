"""Compares what the ranks of each group say they are doing, and words the failure when they disagree."""

from __future__ import annotations

import time
from typing import NamedTuple

from hyper_parallel.transport.wire import name_ranks

Step = tuple[str, int]  # what a rank is doing, and a digest of the sizes and dtypes involved

_RULE = (
    "Every rank must enter sharded modules, and call collectives, in the same order. Shard their parent instead, "
    "or run this part inside `with gathered(model):`."
)


class Failure(NamedTuple):
    kind: str  # divergence, timeout or lost
    text: str


class _History:
    """The steps of one group that some of its ranks have reported and others not yet."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.reported = dict.fromkeys(ranks, 0)
        self.first = 0
        self.steps: list[Step] = []
        self.moved_at = time.monotonic()

    def leader(self) -> int:
        return max(self.reported, key=self.reported.__getitem__)

    def behind(self) -> list[int]:
        return [rank for rank, count in self.reported.items() if count == self.first]

    def forget_agreed(self) -> None:
        agreed = min(self.reported.values()) - self.first
        if agreed or not self.steps:
            del self.steps[:agreed]
            self.first += agreed
            self.moved_at = time.monotonic()


class DivergenceDetector:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._histories: dict[tuple[int, ...], _History] = {}
        self.finished: set[int] = set()

    def report(self, rank: int, ranks: tuple[int, ...], steps: list[Step]) -> Failure | None:
        history = self._histories.get(ranks) or self._histories.setdefault(ranks, _History(ranks))
        start = history.reported[rank] - history.first
        known = history.steps[start : start + len(steps)]
        for ours, theirs in zip(steps, known):
            if ours != theirs:
                return _divergence(*sorted([(rank, ours), (history.leader(), theirs)]))
        if not history.steps:
            history.moved_at = time.monotonic()
        history.steps += steps[len(known) :]
        history.reported[rank] += len(steps)
        return None

    def review(self) -> Failure | None:
        """Look for ranks that others wait for in vain."""
        for history in self._histories.values():
            history.forget_agreed()
            if not history.steps:
                continue
            waiter, doing, behind = history.leader(), history.steps[0][0], history.behind()
            if gone := [rank for rank in behind if rank in self.finished]:
                return Failure("divergence", f"rank {waiter} is {doing} but {name_ranks(gone)} finished. {_RULE}")
            if time.monotonic() - history.moved_at > self._timeout:
                return timed_out(waiter, doing, behind, self._timeout)
        return None


def timed_out(rank: int, doing: str, missing: list[int], timeout: float) -> Failure:
    return Failure(
        "timeout",
        f"rank {rank} waited {timeout:g} s for {name_ranks(missing)} while {doing}. Look at what holds up the missing "
        "ranks, or at the network. If they are only slow, raise init_process_group(timeout=...) or "
        "HYPER_PARALLEL_TIMEOUT.",
    )


def _divergence(first: tuple[int, Step], second: tuple[int, Step]) -> Failure:
    (rank, (doing, _)), (other, (other_doing, _)) = first, second
    if doing == other_doing:
        text = f"ranks {rank} and {other} are both {doing}, but with different sizes or dtypes. They must be equal."
    else:
        text = f"rank {rank} is {doing} but rank {other} is {other_doing}. {_RULE}"
    return Failure("divergence", text)
