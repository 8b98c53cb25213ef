"""Refuses a schedule that leaves work out, repeats it, or orders it so that ranks would wait for ever."""

from __future__ import annotations

from hyper_parallel.pipeline.actions import FORWARD, PASSES, Action, Rows
from hyper_parallel.pipeline.program import check_channels, lower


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
