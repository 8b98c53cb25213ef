"""Sums the weight gradients of a step's micro-batches, and delivers them once at its end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from hyper_parallel.dtensor.holding import HeldWeights, HoldsWeights
from hyper_parallel.pipeline.stage import PipelineStage
from hyper_parallel.platform.api import Module, Platform, Tensor
from hyper_parallel.transport.arrays import HALF_DTYPES


def hold_sharded_weights(stages: Sequence[PipelineStage], cleanup: ExitStack) -> list[HeldWeights]:
    """Gather the stages' sharded weights, until `cleanup` closes."""
    holders = {id(module): module for stage in stages for module in _holders(stage.platform, stage.submod)}
    held = []
    for module in holders.values():
        held.append(module.hold_weights())
        cleanup.callback(held[-1].release)
    return held


def _holders(platform: Platform, module: Module) -> Iterator[HoldsWeights]:
    # `isinstance` with a protocol takes longer than a small layer's forward.
    if hasattr(type(module), "hold_weights") and isinstance(module, HoldsWeights):
        yield module
    else:
        for _, child in platform.modules.children(module):
            yield from _holders(platform, child)


class GradientSums:
    """Gradients of 16-bit weights are summed in float32, except where the framework adds them to `.grad` itself."""

    def __init__(self, stages: Sequence[PipelineStage], parameters: list[list[Tensor]], held: list[HeldWeights]):
        self._platform, self._stages, self._held = stages[0].platform, stages, held
        self._parameters = parameters
        stand_ins = {id(shard): weight for group in held for shard, weight in zip(group.shards, group.weights)}
        self.leaves = {
            stage.stage_index: [stand_ins.get(id(parameter), parameter) for parameter in own]
            for stage, own in zip(stages, parameters)
        }
        self._sums: dict[int, Tensor] = {}
        self._borrowed: set[int] = set()  # sums that are still the tensor which backward gave, perhaps to others too
        dtype_name = self._platform.memory.dtype_name
        halves = {id(weight) for weight in stand_ins.values() if dtype_name(weight) in HALF_DTYPES}
        self._to_widen = {stage: [w for w in leaves if id(w) in halves] for stage, leaves in self.leaves.items()}

    def add(self, stage_index: int, grads: Sequence[Tensor | None]) -> None:
        """After each backward pass, with what it returned."""
        for leaf, grad in zip(self.leaves[stage_index], grads):
            self._add(leaf, grad)
        self._collect(self._to_widen[stage_index])

    def deliver(self) -> None:
        """Reduce what is sharded, and add everything to the gradients that the user sees."""
        totals = self._sums
        for group in self._held:
            self._collect(group.weights)
            reduced = group.reduce([totals.pop(id(weight), None) for weight in group.weights])
            totals.update({id(shard): grad for shard, grad in zip(group.shards, reduced) if grad is not None})
        if self._platform.modules.stores_gradients:
            return
        memory, cast = self._platform.memory, self._platform.ops.cast
        for stage, parameters in zip(self._stages, self._parameters):
            for parameter in parameters:
                if (grad := totals.pop(id(parameter), None)) is not None:
                    if (earlier := stage.gradients.get(id(parameter))) is not None:
                        grad = self._widened(grad) + self._widened(earlier)
                    elif id(parameter) in self._borrowed:
                        grad = memory.copy(grad)  # clipping scales in place
                    stage.gradients[id(parameter)] = memory.contiguous(cast(grad, memory.dtype_name(parameter)))

    def _collect(self, leaves: Sequence[Tensor]) -> None:
        modules = self._platform.modules
        for leaf in leaves:
            if (grad := modules.grad(leaf)) is not None:
                self._add(leaf, grad)
                modules.set_grad(leaf, None)

    def _add(self, leaf: Tensor, grad: Tensor | None) -> None:
        if grad is None:
            return
        grad, total = self._widened(grad), self._sums.get(id(leaf))
        self._sums[id(leaf)] = grad if total is None else total + grad
        (self._borrowed.add if total is None else self._borrowed.discard)(id(leaf))

    def _widened(self, grad: Tensor) -> Tensor:
        is_half = self._platform.memory.dtype_name(grad) in HALF_DTYPES
        return self._platform.ops.cast(grad, "float32") if is_half else grad
