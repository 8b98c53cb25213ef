"""The built-in schedules. With `ranks` ranks, stage s lies on rank s % ranks, except in ZB-V."""

from __future__ import annotations

import functools
from collections import Counter, deque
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


def zero_bubble_v(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Action]:
    """ZB-V: the stages go down the ranks and up again, so that no rank idles once it has started."""
    return list(_v_rows(ranks, microbatches)[rank])


@functools.lru_cache(maxsize=1)
def _v_rows(ranks: int, microbatches: int) -> list[list[Action]]:
    """Played through in ticks of one pass. A rank takes the most urgent one that is ready, within 1F1B's memory."""
    count, done = 2 * ranks, Counter[tuple[int, str]]()
    rows: list[list[Action]] = [[] for _ in range(ranks)]

    def choose(down: int, up: int) -> Action | None:
        held_down, held_up = (done[stage, FORWARD] - done[stage, WEIGHT_GRAD] for stage in (down, up))
        has_room = held_down + held_up < count
        arrived = done[down - 1, FORWARD] if down else microbatches
        allowed = {  # how many of each pass may have run after this tick, the most urgent first
            (up, FORWARD): done[up - 1, FORWARD] * has_room,
            (down, FORWARD): arrived * (has_room and held_down < count - 1),  # the way up needs room too
            (down, INPUT_GRAD): done[down + 1, INPUT_GRAD],
            (up, INPUT_GRAD): done[up + 1, INPUT_GRAD] if down else done[up, FORWARD],
            (down, WEIGHT_GRAD): done[down, INPUT_GRAD],
            (up, WEIGHT_GRAD): done[up, INPUT_GRAD],
        }
        return next((Action(*work, done[work]) for work, most in allowed.items() if done[work] < most), None)

    while any(tick := [choose(*stages_of(V_SHAPED, rank, ranks, 2)) for rank in range(ranks)]):
        for row, action in zip(rows, tick):
            if action:
                row.append(action)
                done[action.stage, action.kind] += 1
    return rows


def stages_of(name: str, rank: int, ranks: int, chunks: int) -> list[int]:
    """The stages that a schedule puts on a rank."""
    return [rank, 2 * ranks - 1 - rank][:chunks] if name == V_SHAPED else list(range(rank, ranks * chunks, ranks))


def usual_stages_per_rank(name: str) -> int:
    return 1 if name in ("gpipe", "1f1b", "zero_bubble") else 2


V_SHAPED = "zbv_zero_bubble"
GENERATORS: dict[str, Generator] = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": one_forward_one_backward,
    "zero_bubble": zero_bubble,
    "looped_bfs": gpipe,
    "interleaved_zero_bubble": zero_bubble,
    V_SHAPED: zero_bubble_v,
}
