"""Moves the matrices of each round to their owners and the results back, while other rounds are worked on."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Protocol

from hyper_parallel.optim.owners import Hop, Job, Round
from hyper_parallel.platform import Group, Shape, Tensor, memory, ops

Pieces = dict[int, Tensor]  # by the place of a job in its round
_Key = tuple[int, int]  # of a piece that travels: the other rank, and that place


class Work(Protocol):
    def part(self, job: Job) -> Tensor:
        """This rank's part of a job. It is asked once, if the rank has any."""

    def results(self, jobs: Sequence[Job], wholes: Sequence[Tensor]) -> list[Tensor]:
        """On the owner. They are contiguous, and have the shapes of the wholes."""

    def take(self, job: Job, part: Tensor) -> None:
        """This rank's part of the result."""


def run(families: Sequence[Sequence[Round]], work: Work) -> None:
    """While a round is worked on, the next ones travel to their owners and the earlier ones travel back."""
    # A family ends before the next begins: ranks with different experts may have different numbers of rounds.
    for rounds in families:
        waiting, under_way = [_journey(each, work) for each in reversed(rounds)], list[Iterator[bool]]()
        while waiting or under_way:
            starting = [waiting.pop()] if waiting else []
            under_way = [journey for journey in starting + under_way if next(journey, False)]


def _journey(turn: Round, work: Work) -> Generator[bool]:
    """It pauses on each axis, even where nothing moves: or ranks would interleave the rounds differently."""
    jobs, levels = turn.jobs, range(len(turn.jobs[0].hops))
    pieces: Pieces = {place: work.part(job) for place, job in enumerate(jobs) if job.own_rows}
    for level in levels:
        pieces = yield from _gather(turn, level, pieces)
    pieces = dict(zip(pieces, work.results([jobs[place] for place in pieces], list(pieces.values()))))
    for level in reversed(levels):
        pieces = yield from _scatter(turn, level, pieces)
    for place, piece in pieces.items():
        work.take(jobs[place], piece)


def _hops_here(turn: Round, level: int) -> dict[int, Hop]:
    """Of the jobs that pass through this rank's group on an axis. All its ranks find the same."""
    return {
        place: job.hops[level]
        for place, job in enumerate(turn.jobs)
        if job.hops[level].parts and all(hop.owner == hop.group.index for hop in job.hops[:level])
    }


def _gather(turn: Round, level: int, pieces: Pieces) -> Generator[bool, None, Pieces]:
    group = turn.jobs[0].hops[level].group
    hops = {
        place: hop
        for place, hop in _hops_here(turn, level).items()
        if all(later.group.index in later.sources for later in turn.jobs[place].hops[level + 1 :])
    }
    own = {place: hop for place, hop in hops.items() if hop.owner == group.index}
    wait = _all_to_all(
        turn,
        group,
        {(hop.owner, place): pieces[place] for place, hop in hops.items() if group.index in hop.sources},
        {(source, place): hop.shape_on(source) for place, hop in own.items() for source in hop.sources},
        f"sending {turn.label} to the ranks that orthogonalise them",
        is_needed=any(hop.sources != [hop.owner] for hop in hops.values()),
    )
    pieces.clear()
    yield True
    found = wait()
    return {place: joined([found[source, place] for source in hop.sources], hop.dim) for place, hop in own.items()}


def _scatter(turn: Round, level: int, pieces: Pieces) -> Generator[bool, None, Pieces]:
    group, hops = turn.jobs[0].hops[level].group, _hops_here(turn, level)
    wait = _all_to_all(
        turn,
        group,
        {
            (index, place): memory.contiguous(ops.narrow(piece, hops[place].dim, run.start, len(run)))
            for place, piece in pieces.items()
            for index, run in hops[place].parts.items()
        },
        {(hop.owner, place): hop.shape_on(group.index) for place, hop in hops.items() if group.index in hop.parts},
        f"handing back the updates of {turn.label}",
        is_needed=any(list(hop.parts) != [hop.owner] for hop in hops.values()),
    )
    pieces.clear()
    yield True
    return {place: piece for (_, place), piece in wait().items()}


def _all_to_all(
    turn: Round, group: Group, outgoing: dict[_Key, Tensor], incoming: dict[_Key, Shape], doing: str, *, is_needed: bool
) -> Callable[[], dict[_Key, Tensor]]:
    """What a rank has for itself stays where it is. Unless it `is_needed`, no rank has anything else."""
    kept = {key: piece for key, piece in outgoing.items() if key[0] == group.index}
    if not is_needed:
        return kept.copy
    sent, received = ([key for key in sorted(keys) if key[0] != group.index] for keys in (outgoing, incoming))
    send_rows, receive_rows = [0] * group.size, [0] * group.size
    for key in sent:
        send_rows[key[0]] += math.prod(outgoing[key].shape)
    for key in received:
        receive_rows[key[0]] += math.prod(incoming[key])
    flat = [outgoing[key].reshape((-1,)) for key in sent] or [memory.zeros((0,), turn.dtype, turn.device)]
    wait = group.all_to_all(memory.contiguous(joined(flat, 0)), send_rows, receive_rows, doing)

    def finish() -> dict[_Key, Tensor]:
        (whole,) = wait()
        runs = ops.split(whole, [math.prod(incoming[key]) for key in received], 0) if received else ()
        return kept | {key: run.reshape(incoming[key]) for key, run in zip(received, runs)}

    return finish


def joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else ops.cat(tensors, dim)
