"""Sums the weight gradients of a step's micro-batches, and delivers them once at its end."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from hyper_parallel.core.grads import Totals, accumulate, hold_gradient
from hyper_parallel.core.params import HeldWeights, HoldsWeights
from hyper_parallel.pipeline.stage import PipelineStage
from hyper_parallel.platform import Module, Tensor, memory, modules
from hyper_parallel.transport.arrays import HALF_DTYPES


def hold_sharded_weights(stages: Sequence[PipelineStage], cleanup: ExitStack) -> list[HeldWeights]:
    """Gather the stages' sharded weights, until `cleanup` closes."""
    holders = {id(module): module for stage in stages for module in _holders(stage.submod)}
    held = []
    for module in holders.values():
        held.append(module.hold_weights())
        cleanup.callback(held[-1].release)
    return held


def _holders(module: Module) -> Iterator[HoldsWeights]:
    # `isinstance` with a protocol takes longer than a small layer's forward.
    if hasattr(type(module), "hold_weights") and isinstance(module, HoldsWeights):
        yield module
    else:
        for _, child in modules.children(module):
            yield from _holders(child)


class GradientSums:
    """Gradients of 16-bit weights are summed in float32, except where the framework adds them to `.grad` itself."""

    def __init__(self, stages: Sequence[PipelineStage], parameters: list[list[Tensor]], held: list[HeldWeights]):
        self._held, self._parameters = held, parameters
        stand_ins = {id(shard): weight for group in held for shard, weight in zip(group.shards, group.weights)}
        self.leaves = {
            stage.stage_index: [stand_ins.get(id(parameter), parameter) for parameter in own]
            for stage, own in zip(stages, parameters)
        }
        self._sums = Totals[int]()
        dtype_name = memory.dtype_name
        halves = {id(weight) for weight in stand_ins.values() if dtype_name(weight) in HALF_DTYPES}
        self._to_widen = {stage: [w for w in leaves if id(w) in halves] for stage, leaves in self.leaves.items()}

    def add(self, stage_index: int, grads: Sequence[Tensor | None]) -> None:
        """After each backward pass, with what it returned."""
        accumulate(self._sums, dict(zip(map(id, self.leaves[stage_index]), grads)))
        self._collect(self._to_widen[stage_index])

    def deliver(self) -> None:
        """Reduce what is sharded, and add everything to the gradients that the user sees."""
        totals = self._sums
        for group in self._held:
            self._collect(group.weights)
            reduced = group.reduce([totals.pop(id(weight), None) for weight in group.weights])
            totals.update({id(shard): grad for shard, grad in zip(group.shards, reduced) if grad is not None})
        for parameter in itertools.chain(*self._parameters):
            if (grad := totals.pop(id(parameter), None)) is not None:
                hold_gradient(parameter, grad)

    def _collect(self, leaves: Sequence[Tensor]) -> None:
        for leaf in leaves:
            if (grad := modules.grad(leaf)) is not None:
                accumulate(self._sums, {id(leaf): grad})
                modules.set_grad(leaf, None)
