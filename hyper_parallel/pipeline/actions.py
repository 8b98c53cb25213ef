"""The pieces of work in a pipeline step, and what each of them waits for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

FORWARD, BACKWARD, INPUT_GRAD, WEIGHT_GRAD = "FBIW"
PASSES = {FORWARD: "forward", BACKWARD: "backward", INPUT_GRAD: "input-gradient", WEIGHT_GRAD: "weight-gradient"}

_NOTATION = re.compile(r"([0-9]{1,9})([FBIW])([0-9]{1,9})")


class Action(NamedTuple):
    """One pass of a stage over a micro-batch, written as in "2F5". A backward (B) may be split into I and W."""

    stage: int
    kind: str
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


class Message(NamedTuple):
    """The outputs or the input gradients that a stage hands to its neighbour."""

    source: int
    target: int
    microbatch: int

    def __str__(self) -> str:
        what = "activations" if self.target > self.source else "gradients"
        return f"the {what} of micro-batch {self.microbatch} from stage {self.source} to stage {self.target}"


Rows = Sequence[Sequence[Action]]  # for each rank, its actions in order


def parse_action(value: object) -> Action:
    """From text such as "2F5", or a (stage, kind, micro-batch) tuple."""
    if isinstance(value, str) and (match := _NOTATION.fullmatch(value)):
        return Action(int(match[1]), match[2], int(match[3]))
    if isinstance(value, (tuple, list)) and len(value) == 3:
        stage, kind, microbatch = value
        if type(stage) is type(microbatch) is int and min(stage, microbatch) >= 0 and kind in tuple(PASSES):
            return Action(stage, kind, microbatch)
    raise ValueError(
        f"{value!r:.60} is not an action. Write the stage, then F (forward), B (backward), I (input gradients) or W "
        "(weight gradients), then the micro-batch, as in '2F5' or (2, 'F', 5)."
    )


def message_needed(action: Action, num_stages: int) -> Message | None:
    source = action.stage + (-1 if action.kind == FORWARD else 1)
    if action.kind == WEIGHT_GRAD or not 0 <= source < num_stages:
        return None
    return Message(source, action.stage, action.microbatch)


def message_made(action: Action, num_stages: int) -> Message | None:
    target = action.stage + (1 if action.kind == FORWARD else -1)
    if action.kind == WEIGHT_GRAD or not 0 <= target < num_stages:
        return None
    return Message(action.stage, target, action.microbatch)


def stage_ranks(rows: Rows) -> dict[int, int]:
    """The rank of each stage."""
    return {action.stage: rank for rank, row in enumerate(rows) for action in row}
