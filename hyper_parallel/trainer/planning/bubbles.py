"""What a built-in pipeline schedule costs, without playing every micro-batch through."""

from __future__ import annotations

import functools

from hyper_parallel.pipeline.generators import GENERATORS
from hyper_parallel.pipeline.plan import most_in_flight
from hyper_parallel.pipeline.simulator import Timeline, simulate


@functools.lru_cache(maxsize=4096)
def bubble(schedule: str, ranks: int, microbatches: int, chunks: int) -> float:
    """Idle over busy time, for equal stages and three passes of equal cost."""
    if chunks == 1 and schedule != "zero_bubble":
        return (ranks - 1) / microbatches
    if microbatches % ranks == 0 and schedule == "interleaved":
        return (ranks - 1) / (chunks * microbatches)
    if microbatches >= ranks and chunks == 1:
        return (ranks - 1) / (3 * microbatches)
    fewer = _like(microbatches, ranks)
    rows = [GENERATORS[schedule](rank, ranks, fewer, chunks) for rank in range(ranks)]
    return Timeline(simulate(rows)).bubble * fewer / microbatches


@functools.lru_cache(maxsize=4096)
def in_flight(schedule: str, ranks: int, microbatches: int, chunks: int, rank: int) -> int:
    """The most forwards, each of one stage, whose activations a rank holds."""
    if schedule == "gpipe":
        return microbatches * chunks
    return most_in_flight(GENERATORS[schedule](rank, ranks, _like(microbatches, ranks), chunks))


def _like(microbatches: int, ranks: int) -> int:
    """Once the pipeline is full, further rounds add neither idle time nor activations."""
    return min(microbatches, 4 * ranks + microbatches % ranks)
