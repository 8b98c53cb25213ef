"""The built-in schedules. With `ranks` ranks, stage s lies on rank s % ranks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from hyper_parallel.pipeline.actions import BACKWARD, FORWARD, INPUT_GRAD, WEIGHT_GRAD, Action

Generator = Callable[[int, int, int, int], list[Action]]  # (rank, ranks, micro-batches, stages a rank) -> its row


def gpipe(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Action]:
    """All forwards, then all backwards."""
    stages = range(rank, ranks * chunks, ranks)
    forwards = [Action(stage, FORWARD, i) for stage in stages for i in range(microbatches)]
    return forwards + [Action(stage, BACKWARD, i) for stage in reversed(stages) for i in range(microbatches)]


def one_forward_one_backward(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Action]:
    """Enough forwards to fill the pipeline, then one of each in turn. A rank's stages take turns by rounds."""
    stages = range(rank, ranks * chunks, ranks)
    # A round is one micro-batch a rank. The last is planned whole and thinned out: leaving work out cannot deadlock.
    rounds = [range(start, start + ranks) for start in range(0, microbatches, ranks)]
    forwards = [Action(stage, FORWARD, i) for batch in rounds for stage in stages for i in batch]
    backwards = [Action(stage, BACKWARD, i) for batch in rounds for stage in reversed(stages) for i in batch]
    later_ranks = ranks - 1 - rank
    warmup = later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * ranks
    row = forwards[:warmup]
    for turn, backward in enumerate(backwards, warmup):
        row += [*forwards[turn : turn + 1], backward]
    return [action for action in row if action.microbatch < microbatches]


def zero_bubble(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Action]:
    """1F1B in which rank r runs its weight gradients r backwards late (ZB-H1), so that they fill the closing bubble."""
    row: list[Action] = []
    deferred: deque[Action] = deque()
    for action in one_forward_one_backward(rank, ranks, microbatches, chunks):
        if action.kind == FORWARD:
            row.append(action)
            continue
        row.append(action._replace(kind=INPUT_GRAD))
        deferred.append(action._replace(kind=WEIGHT_GRAD))
        if len(deferred) > rank:
            row.append(deferred.popleft())
    return row + list(deferred)


GENERATORS: dict[str, Generator] = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": one_forward_one_backward,
    "zero_bubble": zero_bubble,
}
