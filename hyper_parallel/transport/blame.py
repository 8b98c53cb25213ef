"""Finds the ranks behind a timeout. Those that a rank waits for may only be waiting too, in another group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from hyper_parallel.transport.divergence import Failure, Overdue, Stall
from hyper_parallel.transport.rank_sets import unpack
from hyper_parallel.transport.wire import name_ranks

SILENT = "does not answer: it is stopped, swapping, or held in native code"
_MOST_PLACES = 3


class Whereabouts(NamedTuple):
    """A rank's answer to the roll call."""

    place: str  # completes "rank 3 ..."
    waits: list[str]  # the peers, packed, of each wait that has lasted


def blame(overdue: Overdue, answers: Mapping[int, Whereabouts], stalls: Sequence[Stall], timeout: float) -> Failure:
    graph = _WaitsFor(answers, stalls)
    direct = set(graph.missing(overdue.rank, overdue.peers)) - {overdue.rank}
    reached = graph.reach(direct)
    # On a device a rank waits out of our sight, so a step that it is ahead by counts as a wait, unless all are ahead.
    at_fault = (
        [rank for rank in reached if not graph.awaited(rank)]
        or [rank for rank in reached if rank != overdue.rank and not (rank in answers and answers[rank].waits)]
        or sorted(direct)
    )
    places: defaultdict[str, list[int]] = defaultdict(list)
    for rank in at_fault:
        places[answers[rank].place if rank in answers else SILENT].append(rank)
    lines = [
        f"{'each of ' * (len(ranks) > 1)}{name_ranks(ranks)} {place}"
        for place, ranks in list(places.items())[:_MOST_PLACES]
    ]
    return timed_out(overdue.rank, overdue.doing, at_fault, timeout, lines)


def timed_out(rank: int, doing: str, missing: list[int], timeout: float, places: Sequence[str] = ()) -> Failure:
    lines = [f"rank {rank} waited {timeout:g} s for {name_ranks(missing)} while {doing}."]
    lines += [f"  {place}." for place in places]
    lines.append("If that is only slow, raise init_process_group(timeout=...) or HYPER_PARALLEL_TIMEOUT.")
    return Failure("timeout", "\n".join(lines))


class _WaitsFor:
    """Each group is unpacked and followed once, however many ranks wait for it."""

    def __init__(self, answers: Mapping[int, Whereabouts], stalls: Sequence[Stall]) -> None:
        self._answers = answers
        known: dict[frozenset[int], frozenset[int]] = {}
        self._members = cache(lambda group: known.setdefault(ranks := frozenset(unpack(group)), ranks))
        self._ahead_in: defaultdict[int, list[Stall]] = defaultdict(list)
        for stall in stalls:
            for rank in stall.ahead:
                self._ahead_in[rank].append(stall)

    def missing(self, rank: int, peers: str) -> Collection[int]:
        members = self._members(peers)
        return next((each.behind for each in self._ahead_in[rank] if self._members(each.group) is members), members)

    def awaited(self, rank: int) -> list[Collection[int]]:
        waits = self._answers[rank].waits if rank in self._answers else []
        return [*(stall.behind for stall in self._ahead_in[rank]), *(self.missing(rank, peers) for peers in waits)]

    def reach(self, start: Collection[int]) -> list[int]:
        reached, stack, followed = set(start), list(start), set()
        while stack:
            for ranks in self.awaited(stack.pop()):
                if id(ranks) not in followed:
                    followed.add(id(ranks))
                    stack += [rank for rank in ranks if rank not in reached]
                    reached.update(ranks)
        return sorted(reached)
