"""A run whose layers are spread over pipeline ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from hyper_parallel.models import Llama
from hyper_parallel.pipeline import Microbatches, PipelinePlan, PipelineSchedule, PipelineStage
from hyper_parallel.pipeline.microbatches import even_run
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor
from hyper_parallel.trainer.accumulation import LossFunction
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.data import MicroBatch
from hyper_parallel.trainer.meshes import Meshes
from hyper_parallel.trainer.parallelize import build_part

_EMBEDDING = {"embedding": "model.embed_tokens.weight"}  # a last part holds its tied head under this name too


class Pipeline:
    """This rank's parts of the model, and forward and backward through them. It is called like `Accumulation`."""

    def __init__(
        self,
        config: Config,
        meshes: Meshes,
        loss_function: LossFunction,
        auxiliary_loss: Callable[[Llama], Tensor | None] | None = None,
    ) -> None:
        """What `auxiliary_loss` makes of a part after each forward is added to that micro-batch's summed loss."""
        train, sizes, mesh = config.train, config.train.accelerator, meshes.world["pp"]
        self._device, count = train.device, sizes.pp * sizes.stages_per_rank
        self.parts: list[Llama] = []
        stages = []
        for index in range(mesh.get_local_rank(), count, sizes.pp):
            # Layers that are left over go to the early stages, since the last one also runs the head and the loss.
            layers = even_run(config.model.num_hidden_layers, count, index)
            self.parts.append(part := build_part(config, meshes, layers, index == 0, index == count - 1))
            tied = _EMBEDDING if config.model.tie_word_embeddings and index in (0, count - 1) else None
            extra = partial(auxiliary_loss, part) if auxiliary_loss else None
            stages.append(PipelineStage(part, index, count, group=mesh, tied_weights=tied, auxiliary_loss=extra))
        assert train.micro_batch_size
        microbatches = train.global_batch_size // meshes.data_ranks // train.micro_batch_size
        plan = PipelinePlan.named(sizes.pp_schedule, sizes.pp, microbatches, sizes.stages_per_rank)
        self._schedule = PipelineSchedule(stages, plan, loss_function, static_shapes=True)

    def __call__(
        self, micro_batches: Sequence[MicroBatch], parameters: Sequence[Tensor], weight: float
    ) -> tuple[Tensor, list[Tensor | None]]:
        schedule = self._schedule
        loss = self._run(schedule.step, micro_batches, weight)
        grads = dict(zip(map(id, schedule.parameters()), schedule.take_gradients()))
        return loss, [grads[id(parameter)] for parameter in parameters]

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        return self._run(self._schedule.eval, micro_batches, 1.0)

    def _run(self, method: Callable[..., object], micro_batches: Sequence[MicroBatch], weight: float) -> Tensor:
        method(
            Microbatches(each.input_ids for each in micro_batches),
            target=Microbatches(each.labels for each in micro_batches),
            loss_weights=[weight] * len(micro_batches),
            return_outputs=False,
            **{key: Microbatches(each.extras[key] for each in micro_batches) for key in micro_batches[0].extras},
        )
        loss = self._schedule.loss
        return get_platform().memory.zeros((), "float32", self._device) if loss is None else loss
