"""This rank's parts of the model, and forward and backward over a step's micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import cast

import numpy as np

from hyper_parallel.core.grads import Totals, accumulate, take_gradient
from hyper_parallel.core.wrap import Method
from hyper_parallel.data.loader import MicroBatch
from hyper_parallel.fsdp.module import FSDPModule
from hyper_parallel.models.spec import ModelSpec
from hyper_parallel.pipeline.microbatches import Microbatches
from hyper_parallel.pipeline.plan import PipelinePlan
from hyper_parallel.pipeline.schedules import PipelineSchedule
from hyper_parallel.pipeline.stage import PipelineStage
from hyper_parallel.platform import Tensor, autograd, get_platform, memory, ops
from hyper_parallel.platform.api import Module
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.trainer.batch_shape import micro_batch_count, with_padding
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.memory.budget import recomputed_layers
from hyper_parallel.trainer.objective import Objective
from hyper_parallel.trainer.parallel_dims import ParallelDims
from hyper_parallel.trainer.parallelize import build_part, stage_parts, tied_weights, unsharded_part


class ForwardBackward:
    """Without a pipeline: one micro-batch after another."""

    def __init__(
        self, config: Config, spec: ModelSpec, meshes: ParallelDims, objective: Objective, whole: Module | None = None
    ) -> None:
        self._spec, self._objective, self._train = spec, objective, config.train
        parts, indices = stage_parts(config), config.train.accelerator.stages_on(meshes.world.get_local_rank("pp"))
        self._own = [(index, parts[index]) for index in indices]
        self._cp_rank = meshes.world.get_local_rank("cp")
        transport = current_world().transport_name if config.train.device == "cpu" else "nccl"
        self.recomputed = recomputed_layers(with_padding(config), spec, transport, meshes.world.get_local_rank("pp"))
        self.parts = [build_part(config, spec, meshes, part, whole, self.recomputed) for _, part in self._own]
        # A reduction's results are new, but autograd may give one tensor for two parameters.
        self._is_reduced = meshes.expert_weights.size() > 1
        objective.count_experts(self.parts[0] if whole is None else whole)

    def __call__(
        self, micro_batches: Sequence[MicroBatch], parameters: Sequence[Tensor], weight: float
    ) -> tuple[Tensor, list[Tensor | None]]:
        """This rank's summed loss times `weight`, and the gradients of that summed over the ranks."""
        model = cast(FSDPModule, self.parts[0])
        losses: list[Tensor] = []
        totals = Totals[int](takes_first=self._is_reduced)
        for number, micro_batch in enumerate(micro_batches, 1):
            last = number == len(micro_batches)
            model.set_requires_gradient_sync(last or self._train.accelerator.reduce_every_micro_batch)
            model.set_requires_all_reduce(last)
            with self._drawing(micro_batch):
                loss, grads = autograd.value_and_grad(partial(self._loss, micro_batch, weight), parameters)
            if len(micro_batches) == 1:
                return loss, grads
            losses.append(loss)
            while grads:  # one at a time, so that no third set of gradients exists
                accumulate(totals, {len(grads) - 1: grads.pop()})
        pairs = [(totals[index], memory.dtype_name(p)) for index, p in enumerate(parameters)]
        return sum(losses[1:], losses[0]), [None if grad is None else ops.cast(grad, dtype) for grad, dtype in pairs]

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """This rank's summed loss."""
        with autograd.no_grad():
            first, *others = (self._loss(each, 1.0) for each in micro_batches)
        return sum(others, first)

    def _loss(self, micro_batch: MicroBatch, weight: float) -> Tensor:
        model = self.parts[0]
        with self._objective.fusing(model):
            output = cast(Method, model)(micro_batch.input_ids, **self._spec.keywords(model, micro_batch.extras))
        loss, extra = self._objective.loss(output, micro_batch), self._objective.auxiliary_loss(model)
        return (loss if extra is None else loss + extra) * weight

    def _drawing(self, micro_batch: MicroBatch, stage: int = 0) -> AbstractContextManager[object]:
        """The framework's own dropout follows the micro-batch, whichever data-parallel rank runs it."""
        if not self._spec._may_draw or micro_batch.place is None:
            return nullcontext()
        # Ranks with different tokens or layers must not drop the same elements.
        (seed,) = np.random.SeedSequence(
            self._train.seed, spawn_key=(*micro_batch.place, stage, self._cp_rank)
        ).generate_state(1)
        return get_platform().device.seeded_draws(int(seed))


class PipelinedForwardBackward(ForwardBackward):
    def __init__(self, config: Config, spec: ModelSpec, meshes: ParallelDims, objective: Objective) -> None:
        whole = unsharded_part(config, spec)
        ties = tied_weights(config, spec, whole)
        super().__init__(config, spec, meshes, objective, whole)
        train, sizes = config.train, config.train.accelerator
        stages = [
            PipelineStage(
                part,
                index,
                len(ties),
                group=meshes.stages,
                tied_weights=ties[index],
                auxiliary_loss=partial(objective.auxiliary_loss, part),
            )
            for (index, _), part in zip(self._own, self.parts)
        ]
        microbatches = micro_batch_count(train, meshes.data_ranks)
        plan = PipelinePlan.named(sizes.pp_schedule, sizes.pp, microbatches, sizes.stages_per_rank)
        self._schedule = PipelineSchedule(stages, plan, objective.loss, static_shapes=True)

    def __call__(
        self, micro_batches: Sequence[MicroBatch], parameters: Sequence[Tensor], weight: float
    ) -> tuple[Tensor, list[Tensor | None]]:
        return self._run(self._schedule.step, micro_batches, weight), list(map(take_gradient, parameters))

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        return self._run(self._schedule.eval, micro_batches, 1.0)

    def _run(self, method: Callable[..., object], micro_batches: Sequence[MicroBatch], weight: float) -> Tensor:
        keywords = [self._spec.keywords(self.parts[0], each.extras) for each in micro_batches]
        for stage in self._schedule.stages:
            stage._around_forward = partial(self._drawing_in, micro_batches, stage.stage_index)
        with self._objective.fusing(self.parts[-1]), self._drawing(micro_batches[0]):  # for the replays in backward
            method(
                Microbatches(each.input_ids for each in micro_batches),
                target=Microbatches(micro_batches),
                loss_weights=[weight] * len(micro_batches),
                return_outputs=False,
                **{key: Microbatches(each[key] for each in keywords) for key in keywords[0]},
            )
        loss = self._schedule.loss
        return memory.zeros((), "float32", self._train.device) if loss is None else loss

    def _drawing_in(
        self, micro_batches: Sequence[MicroBatch], stage: int, number: int
    ) -> AbstractContextManager[object]:
        return self._drawing(micro_batches[number], stage)
