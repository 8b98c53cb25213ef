"""What a forward leaves behind for its backward."""

from __future__ import annotations

from collections.abc import Sequence

from hyper_parallel.fsdp.parameter import ShardedParameter
from hyper_parallel.fsdp.unit import Unit
from hyper_parallel.platform.api import Tensor


class Call:
    """One use of a unit's weights. It points neither to its trace nor, once closed, to them: the graph frees both."""

    __slots__ = (
        "closed_at",
        "is_needed",
        "keys",
        "modules_to_run",
        "opened_at",
        "regathers",
        "stamp",
        "trainable",
        "unit",
        "versions",
        "weights",
    )

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.weights: Sequence[Tensor] = ()
        self.versions: list[int] = []  # of the weights, when it opened
        self.stamp: list[int] = []  # of the shards
        self.keys: Sequence[int] = ()  # the storages that are swapped out of the graph
        self.trainable: list[ShardedParameter] = []
        self.opened_at = self.closed_at = -1  # positions in the trace, if it is recorded
        self.regathers = False  # whether its weights are freed after forward
        self.is_needed = False  # whether backward can pass through it
        self.modules_to_run = len(unit.modules)


# Each recorded call appears twice: where it opened and where it closed.
Trace = list[Call]
