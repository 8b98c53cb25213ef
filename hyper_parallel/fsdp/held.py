"""Whole weights that outlive a forward, and so may go stale."""

from __future__ import annotations

import math
from collections.abc import Callable

from hyper_parallel.fsdp.unit import Unit
from hyper_parallel.platform.api import Tensor


class Held:
    def __init__(self, unit: Unit, arrival: Callable[[], list[Tensor]]) -> None:
        self._unit, self._stamp = unit, unit.stamp()
        self._arrival: Callable[[], list[Tensor]] | None = arrival
        self._weights: list[Tensor] = []
        self._snapshots: list[Tensor] = []

    def wait(self) -> list[Tensor]:
        if self._arrival is not None:
            arrival, self._arrival = self._arrival, None
            self._weights = arrival()
        return self._weights

    def expect_update(self) -> None:
        """Gradients have been handed out, and many updates leave no trace in a version counter."""
        self._snapshots = self._snapshots or list(map(self._unit.platform.memory.copy, self._unit.shards))

    def weights(self) -> list[Tensor]:
        """Gathers again if the shards have changed."""
        weights, unit = self.wait(), self._unit
        if self._differs_from_snapshots() if self._snapshots else self._stamp != unit.stamp():
            unit.inspect()
            self._weights = weights = unit.start_gather()()
        self._stamp, self._snapshots = unit.stamp(), []
        return weights

    def _differs_from_snapshots(self) -> bool:
        unit = self._unit
        memory, ops = unit.platform.memory, unit.platform.ops
        changes = [
            ops.cast(memory.alias(shard), "float32") - ops.cast(snapshot, "float32")
            for shard, snapshot in zip(unit.shards, self._snapshots)
        ]
        largest = memory.copy(ops.norm(changes, math.inf), unit.device)
        return float(unit.group.all_reduce([largest], f"checking {unit.label} for updates")()[0]) != 0
