"""A schedule as plain data. One that leaves work out, repeats it, or would make ranks wait for ever is refused."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from hyper_parallel.pipeline.actions import (
    BACKWARD,
    FORWARD,
    INPUT_GRAD,
    PASSES,
    WEIGHT_GRAD,
    Action,
    Rows,
    parse_action,
)
from hyper_parallel.pipeline.generators import GENERATORS, V_SHAPED
from hyper_parallel.pipeline.program import check_channels, lower
from hyper_parallel.pipeline.simulator import Timeline, simulate

MOST_ACTIONS = 3_000_000  # 64 ranks of 8 stages with 1,024 micro-batches have half as many


def check(rows: Rows) -> None:
    _check_placement(rows)
    _check_passes(rows)
    # Lowering simulates the schedule, which finds ranks that wait for each other's work.
    check_channels(lower(rows))


def _check_placement(rows: Rows) -> None:
    if not rows:
        raise ValueError("The schedule is empty. Give one list of actions for each rank.")
    homes: dict[int, int] = {}
    for rank, row in enumerate(rows):
        if not row:
            raise ValueError(f"The schedule gives rank {rank} nothing to do. Every rank needs a stage.")
        for action in row:
            if homes.setdefault(action.stage, rank) != rank:
                raise ValueError(
                    f"The schedule runs stage {action.stage} on ranks {homes[action.stage]} and {rank}. "
                    "Keep each stage on one rank."
                )


def _check_passes(rows: Rows) -> None:
    passes: dict[tuple[int, int], str] = {}
    for row in rows:
        for stage, kind, microbatch in row:
            passes[stage, microbatch] = passes.get((stage, microbatch), "") + kind
    stages, microbatches = (1 + max(numbers) for numbers in zip(*passes))
    forward_only = set(passes.values()) == {FORWARD}
    for stage in range(stages):
        for microbatch in range(microbatches):
            kinds = passes.get((stage, microbatch), "")
            if kinds not in (("F",) if forward_only else ("FB", "FIW")):
                found = ", ".join(f"{Action(stage, kind, microbatch)} ({PASSES[kind]})" for kind in kinds[:6])
                raise ValueError(
                    f"For micro-batch {microbatch} on stage {stage}, the schedule has {found or 'nothing'}. It needs F "
                    "and then B, or F, I and W, each once and in that order."
                )


@dataclass(frozen=True, init=False, repr=False)
class PipelinePlan:
    """For each rank, its actions in order. Making one checks it, so a plan that exists cannot deadlock.

    A rank's row is text such as "0F0 0F1 0B0 0B1", or a list of such actions or of (stage, kind, micro-batch)
    tuples. The whole plan may be text too, with one line a rank.
    """

    actions: tuple[tuple[Action, ...], ...]

    def __init__(self, actions: str | Iterable[str | Iterable[object]]) -> None:
        rows = actions.strip().splitlines() if isinstance(actions, str) else actions
        words = [row.replace(",", " ").split() if isinstance(row, str) else list(row) for row in rows]
        _check_size(sum(map(len, words)))
        object.__setattr__(self, "actions", tuple(tuple(map(parse_action, row)) for row in words))
        check(self.actions)

    @classmethod
    def named(cls, name: str, ranks: int, n_microbatches: int, stages_per_rank: int = 1) -> PipelinePlan:
        """A built-in plan, such as "1f1b". Stage s lies on rank s % ranks, except in "zbv_zero_bubble"."""
        if name not in GENERATORS:
            raise ValueError(f"Unknown pipeline schedule {name!r}. Use one of {', '.join(GENERATORS)}.")
        for label, count in ("ranks", ranks), ("n_microbatches", n_microbatches), ("stages_per_rank", stages_per_rank):
            if type(count) is not int or count < 1:
                raise ValueError(f"{label} must be a whole number of 1 or more, not {count!r}.")
        if name == "1f1b" and stages_per_rank > 1:
            raise ValueError(f"1F1B runs one stage a rank, not {stages_per_rank}. Use the interleaved schedule.")
        if name == V_SHAPED and stages_per_rank != 2:
            raise ValueError(f"ZB-V runs two stages a rank, r and 2 * ranks - 1 - r, not {stages_per_rank}.")
        _check_size(2 * ranks * max(ranks, n_microbatches) * stages_per_rank)
        return cls(GENERATORS[name](rank, ranks, n_microbatches, stages_per_rank) for rank in range(ranks))

    @property
    def num_stages(self) -> int:
        return 1 + max(action.stage for row in self.actions for action in row)

    @property
    def n_microbatches(self) -> int:
        return 1 + max(action.microbatch for action in self.actions[0])

    @property
    def peak_in_flight(self) -> list[int]:
        """For each rank, the most forwards whose activations it holds at one time."""
        return list(map(most_in_flight, self.actions))

    def simulate(self, forward: float = 1, input_grad: float = 1, weight_grad: float = 1) -> Timeline:
        """Play it through with these costs for one stage and micro-batch. A whole backward costs the last two."""
        costs = {FORWARD: forward, INPUT_GRAD: input_grad, WEIGHT_GRAD: weight_grad}
        if not all(0 < cost < math.inf for cost in costs.values()):
            raise ValueError(f"The costs of the three passes must be finite and over 0, not {list(costs.values())}.")
        return Timeline(simulate(self.actions, {**costs, BACKWARD: input_grad + weight_grad}))

    def __str__(self) -> str:
        return "\n".join(" ".join(map(str, row)) for row in self.actions)

    def __repr__(self) -> str:
        return f"PipelinePlan({str(self).splitlines()})"


def most_in_flight(row: Iterable[Action]) -> int:
    change = {FORWARD: 1, INPUT_GRAD: 0, WEIGHT_GRAD: -1, BACKWARD: -1}
    return max(itertools.accumulate(change[action.kind] for action in row))


def _check_size(count: int) -> None:
    if count > MOST_ACTIONS:
        raise ValueError(f"A schedule holds {MOST_ACTIONS:,} actions at most, not {count:,}. Use fewer micro-batches.")
