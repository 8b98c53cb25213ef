"""transformers' Trainer, and those built on it, for a sharded model.

A checkpoint holds the model as `save_pretrained` writes it, and in `sharded/` what a resume reads: weights and
optimizer state, of which each rank writes and reads its own part.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch

from hyper_parallel.checkpoint.load import load_checkpoint
from hyper_parallel.checkpoint.save import save_checkpoint
from hyper_parallel.core.axes import axes_of
from hyper_parallel.dtensor import DeviceMesh, init_device_mesh
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.errors import UsageError
from hyper_parallel.fsdp.module import FSDPModule, own_class, units_in
from hyper_parallel.fsdp.policies import MixedPrecisionPolicy
from hyper_parallel.integrations import private
from hyper_parallel.integrations.accelerate import SHARDED_FOLDER, introduce, unwrapped
from hyper_parallel.integrations.by_name import loading_later, read_afterwards
from hyper_parallel.integrations.patches import mix_in
from hyper_parallel.integrations.saving import State, is_peft_model, save_whole
from hyper_parallel.integrations.sharded import FROM_DDP, is_sharded, parallelized, refuse_stages, stages_around
from hyper_parallel.models.huggingface import load_pretrained
from hyper_parallel.models.transformers.head import with_logits
from hyper_parallel.runtime import barrier, get_rank, get_world_size

__all__ = ["ShardedTrainer", "ShardedTrainerMixin"]

_SCHEDULER_FILE = "scheduler.pt"
_Base: Any = object  # the mixin's `super()` is a trainer


class ShardedTrainerMixin(_Base):  # type: ignore[misc]
    """Goes before `Trainer`, or a subclass of it such as TRL's, among a class's bases.

    A model that is not sharded yet goes through `parallelize`, over `mesh` or else all ranks. So does the reference.
    """

    _mesh: DeviceMesh | None = None

    def __init__(self, *args: Any, mesh: DeviceMesh | None = None, **kwargs: Any) -> None:
        self._mesh = mesh
        with loading_later(type(self)):
            super().__init__(*args, **kwargs)

    @property
    def ref_model(self) -> Any:
        return self._ref_model

    @ref_model.setter
    def ref_model(self, model: Any) -> None:
        """TRL goes on to replace its forward and to run it, all within `__init__`."""
        if isinstance(model, torch.nn.Module) and not is_sharded(model) and is_sharded(vars(self).get("model")):
            axes, options = axes_of(self.model), units_in(self.model)[0].options
            policy = MixedPrecisionPolicy(options.param_dtype, cast_forward_inputs=options.input_dtype is not None)
            with read_afterwards(model):
                parallelized(model, axes.world if axes else self._chosen_mesh(), mp_policy=policy)
        self._ref_model = model

    def create_accelerator_and_postprocess(self) -> None:
        """The first call in `Trainer.__init__`: by now TRL has loaded a model by name, and added its adapters."""
        if self.model is not None:
            self._shard(self.model)
            if hasattr(self, "ref_model"):  # some trainers set it first
                self.ref_model = self.ref_model
        super().create_accelerator_and_postprocess()
        if self.model is not None:
            self._take(self.model)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = self._shard(super().call_model_init(*args, **kwargs))
        self._take(model)
        return model

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args) // self.accelerator.data_ranks.twins)

    def floating_point_ops(self, inputs: Any) -> int:
        """Trainer sums them over all ranks, and would count the elements of shards."""
        if (name := getattr(self.model, "main_input_name", "input_ids")) not in inputs:  # which may be a list of rows
            return 0
        return int(6 * inputs[name].numel() * self._weights // self.accelerator.data_ranks.twins)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if prediction_loss_only else with_logits(model):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def _chosen_mesh(self) -> DeviceMesh:
        return self._mesh or init_device_mesh(self.args.device.type, (get_world_size(),))

    def _shard(self, model: Any) -> Any:
        if not is_sharded(model):
            with read_afterwards(model):
                parallelized(model, self._chosen_mesh())
        return model

    def _take(self, model: Any) -> None:
        if self.args.n_gpu > 1:
            raise UsageError(
                f"Trainer would copy this sharded model to the {self.args.n_gpu} GPUs that one process sees. Start a "
                "process for each, with hyper-parallel run or torchrun."
            )
        introduce(self.accelerator, model)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        self._weights = _count_outside_embeddings(model) * (stages.size() if (stages := stages_around(model)) else 1)
        for module in model.modules():  # label smoothing shifts the labels only for a class whose name it knows
            if isinstance(module, FSDPModule) and hasattr(type(module), "save_pretrained"):
                vars(module)[private.GET_NAME] = functools.partial(str, own_class(type(module)).__name__)

    def _move_model_to_device(self, model: Any, device: object) -> None:
        """Shards lie where their mesh and offload policy put them."""

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.train_sampling_strategy == "batch_rebalance" and self.accelerator.data_ranks.twins > 1:
            raise UsageError(
                "batch_rebalance deals different rows to all ranks, so it cannot serve tp or cp. Unset it."
            )
        return super()._get_train_sampler(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: State | None = None) -> None:
        save = super()._save
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        save_whole(model, state_dict, lambda state, _: save(output_dir, state), "Trainer.save_model")

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        barrier()  # rank 0 has finished this one, and deleted older ones

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_checkpoint(os.path.join(output_dir, SHARDED_FOLDER), self._resumed(), unwrapped(self.optimizer))
        if get_rank() == 0:
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, _SCHEDULER_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not os.path.isdir(folder := os.path.join(checkpoint, SHARDED_FOLDER)):
            if checkpoint and os.path.isfile(os.path.join(checkpoint, _SCHEDULER_FILE)):
                refuse_stages(self.model, *FROM_DDP)
            return super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[no-any-return]
        load_checkpoint(folder, self._resumed(), unwrapped(self.optimizer), rng=False)
        self.lr_scheduler.load_state_dict(torch.load(os.path.join(checkpoint, _SCHEDULER_FILE), weights_only=True))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load = functools.partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        self._load_weights(resume_from_checkpoint, load)

    def _load_best_model(self) -> None:
        self._load_weights(self.state.best_model_checkpoint, super()._load_best_model)

    def _load_weights(self, checkpoint: str, load_whole: Callable[[], None]) -> None:
        self._loading = checkpoint
        if is_peft_model(self.model):
            load_whole()
        elif os.path.isdir(folder := os.path.join(checkpoint, SHARDED_FOLDER)):
            load_checkpoint(folder, self.model, rng=False)
        elif stages_around(self.model):  # the last stage has a tied head, which the files name as the embeddings
            load_pretrained(self.model, checkpoint)
        else:
            load_whole()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Trainer saves weights under the names of the hub's files, and would load only those that the model shares."""
        if load_result.missing_keys and load_result.unexpected_keys and hasattr(self.model, "config"):
            load_pretrained(self.model, self._loading)
        else:
            super()._issue_warnings_after_load(load_result)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        self.accelerator.data_ranks.share_random_state()  # it may have been saved in another layout

    def _resumed(self) -> Any:
        """All of the model, or of one with adapters only what is trained."""
        if not is_peft_model(self.model):
            return self.model
        trained = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        chosen = torch.nn.Module()
        chosen._parameters.update({name: p for name, p in self.model.named_parameters() if id(p) in trained})
        return chosen


class ShardedTrainer(ShardedTrainerMixin, private.require("transformers.Trainer")):  # type: ignore[misc]
    """`transformers.Trainer` for a sharded model, or for one that it is to shard. It also takes `mesh=`."""


def on_meeting(call: Callable[..., None], trainer: Any, /) -> None:
    """A trainer without the mixin gets it when it is given a sharded model."""
    call(trainer)
    if not isinstance(trainer, ShardedTrainerMixin):
        mix_in(trainer, ShardedTrainer)
        trainer._take(trainer.model)


def _count_outside_embeddings(model: Any) -> int:
    tables = {id(p) for m in model.modules() if isinstance(m, torch.nn.Embedding) for p in m.parameters()}
    return sum(math.prod((layout_of(p) or p).shape) for p in model.parameters() if id(p) not in tables)
