"""Plays a schedule through with given costs, and with messages that take no time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from hyper_parallel.pipeline.actions import (
    BACKWARD,
    FORWARD,
    INPUT_GRAD,
    WEIGHT_GRAD,
    Action,
    Message,
    Rows,
    message_made,
    message_needed,
    stage_ranks,
)

EQUAL_PASSES = {FORWARD: 1, INPUT_GRAD: 1, WEIGHT_GRAD: 1, BACKWARD: 2}


class Span(NamedTuple):
    action: Action
    start: float
    end: float


def simulate(rows: Rows, costs: Mapping[str, float] = EQUAL_PASSES) -> list[list[Span]]:
    """When each rank runs each action, starting it as soon as it can."""
    homes = stage_ranks(rows)
    spans: list[list[Span]] = [[] for _ in rows]
    ready: dict[Message | None, float] = {None: 0}
    awake = set(range(len(rows)))
    while awake:
        rank = awake.pop()
        row, done = rows[rank], spans[rank]
        while len(done) < len(row) and (needed := message_needed(row[len(done)], len(homes))) in ready:
            action = row[len(done)]
            start = max(ready[needed], done[-1].end if done else 0)
            done.append(Span(action, start, start + costs[action.kind]))
            if made := message_made(action, len(homes)):
                ready[made] = done[-1].end
                awake.add(homes[made.target])
    stuck = {rank: row[len(done)] for rank, (row, done) in enumerate(zip(rows, spans)) if len(done) < len(row)}
    if stuck:
        raise ValueError(f"The schedule would deadlock: {_cycle(stuck, homes)}. Move the awaited work earlier.")
    return spans


def _cycle(stuck: dict[int, Action], homes: dict[int, int]) -> str:
    """The ranks that wait for each other, without those that only wait for them."""
    waits: dict[int, str] = {}
    rank = min(stuck)
    while rank not in waits:
        needed = message_needed(stuck[rank], len(homes))
        assert needed
        waits[rank] = f"rank {rank} waits at {stuck[rank]} for {needed}"
        rank = homes[needed.source]
    return "; ".join(list(waits.values())[list(waits).index(rank) :])
