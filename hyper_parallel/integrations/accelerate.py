"""What an Accelerator becomes when it first meets a sharded model.

It then shows a job of the ranks that pass different rows: `num_processes`, `process_index`, loaders, gathers and sums
count the ranks that differ only in tp, cp or pp once.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from hyper_parallel.checkpoint.load import load_checkpoint
from hyper_parallel.checkpoint.save import save_checkpoint
from hyper_parallel.core.state_dict import load_full_state_dict
from hyper_parallel.errors import UsageError
from hyper_parallel.integrations import private
from hyper_parallel.integrations.patches import mix_in
from hyper_parallel.integrations.saving import meet, whole_state
from hyper_parallel.integrations.sharded import (
    FROM_DDP,
    DataRanks,
    is_sharded,
    refuse_stages,
    stages_around,
    without_gradient_sync,
)
from hyper_parallel.optim.clip import clip_grad_norm_
from hyper_parallel.runtime import barrier, get_rank, get_world_size

SHARDED_FOLDER = "sharded"
_each_tensor = private.require("accelerate.utils.recursively_apply")


def on_meeting(call: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_known = isinstance(accelerator, ShardedAccelerator)  # then its own method has called this one
    for model in filter(is_sharded, (*args, *kwargs.values())):
        introduce(accelerator, model)
    return (call if is_known else getattr(ShardedAccelerator, call.__name__))(accelerator, *args, **kwargs)


def introduce(accelerator: Any, model: Any) -> None:
    lists = private.MODELS, private.OPTIMIZERS, private.LOADERS, private.SCHEDULERS
    private.check(accelerator, "accelerate", *lists, private.SAVE_HOOKS)
    kind = accelerator.distributed_type.value
    if kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM") or accelerator.parallelism_config:
        raise UsageError(
            f"This model is already sharded, and accelerate is set to split it again, by "
            f"{'a parallelism_config' if accelerator.parallelism_config else kind}. Turn that off in its configuration."
        )
    before = vars(accelerator).get("data_ranks")
    data = DataRanks.of(model).joined(before)
    if data.twins > 1 and data is not before and getattr(accelerator, private.LOADERS):
        raise UsageError(
            "A loader was prepared before this model, and so gives different rows to ranks that differ only in tp or "
            "cp. Prepare the model first, or both in one call."
        )
    accelerator.data_ranks = data
    if not isinstance(accelerator, ShardedAccelerator):
        mix_in(accelerator, ShardedAccelerator)
    for scheduler in getattr(accelerator, private.SCHEDULERS):
        accelerator._paced(scheduler)


class ShardedAccelerator(private.require("accelerate.Accelerator")):  # type: ignore[misc]
    data_ranks: DataRanks
    _gathers_to_first = False

    @property
    def _has_twins(self) -> bool:
        return self.data_ranks.twins > 1 and self.state.num_processes > 1

    @property
    def num_processes(self) -> int:
        return self.data_ranks.size if self._has_twins else int(self.state.num_processes)

    @property
    def process_index(self) -> int:
        return self.data_ranks.index if self._has_twins else int(self.state.process_index)

    @property
    def dispatch_batches(self) -> bool | None:
        chosen: bool | None = self.dataloader_config.dispatch_batches
        if chosen and self._has_twins:
            raise UsageError(
                "dispatch_batches deals different rows to all ranks, so it cannot serve tp or cp. Unset it."
            )
        return False if self._has_twins else chosen

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        if is_sharded(model):  # that mode keeps autocast and compiling, and leaves out DistributedDataParallel
            device_placement, evaluation_mode = False, True
        return super().prepare_model(model, device_placement, evaluation_mode)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if self.state.num_processes != get_world_size():
            raise UsageError(
                f"accelerate sees {self.state.num_processes} of the job's {get_world_size()} ranks, so they would all "
                "get the same rows. On CPUs, pass cpu=True to Accelerator, or use_cpu=True to TrainingArguments."
            )
        if not self._has_twins:
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        seeding = data_loader.worker_init_fn
        if isinstance(seeding, partial) and "rank" in seeding.keywords:  # Trainer's
            data_loader.worker_init_fn = partial(seeding, rank=self.process_index)
        loader = super().prepare_data_loader(data_loader, *args, **kwargs)
        if self.num_processes == 1:  # accelerate then sees no need to shuffle alike
            loader.synchronized_generator = getattr(data_loader.sampler, "generator", None)
            loader.rng_types = ["torch", *(["generator"] if loader.synchronized_generator else [])]
        return loader

    def prepare_scheduler(self, scheduler: Any) -> Any:
        return self._paced(super().prepare_scheduler(scheduler))

    def _paced(self, prepared: Any) -> Any:
        if self._has_twins and not prepared.split_batches:
            mix_in(prepared, _Scheduler)
            prepared.split_batches, prepared.repeats = True, self.num_processes
        return prepared

    @contextlib.contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        with without_gradient_sync(model) if is_sharded(model) else super().no_sync(model):
            yield

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        self.unscale_gradients()
        parameters = [parameters] if torch.is_tensor(parameters) else list(parameters)
        given, models = set(map(id, parameters)), getattr(self, private.MODELS)
        meshes = (stages_around(model) for model in models if not given.isdisjoint(map(id, model.parameters())))
        return clip_grad_norm_(parameters, max_norm, norm_type, pp_mesh=next(filter(None, meshes), None))

    def gather(self, tensor: Any) -> Any:
        gathered = super().gather(tensor)
        return _each_tensor(self.data_ranks.kept, gathered) if self._has_twins else gathered

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self._has_twins and (use_gather_object or not _holds_only_tensors(input_data)):
            return super().gather_for_metrics(input_data if 0 in self.data_ranks.ranks else [], True)
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if self._has_twins and reduction == "sum" and 0 not in self.data_ranks.ranks:
            tensor = _each_tensor(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        job = private.require("accelerate.PartialState")()
        with contextlib.ExitStack() as stack:
            with private.replaced(job, {"num_processes": self.num_processes, "process_index": self.process_index}):
                part = stack.enter_context(super().split_between_processes(inputs, apply_padding))
            yield part

    def unwrap_model(self, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        if not keep_fp32_wrapper and is_sharded(model):  # accelerate would take off all wrappers, ours too
            state = vars(super().unwrap_model(model, keep_torch_compile=False))
            if own := state.pop(private.FORWARD_WITHOUT_AUTOCAST, None):
                state["forward"] = own
        return super().unwrap_model(model, keep_fp32_wrapper, keep_torch_compile)

    def wait_for_everyone(self) -> None:
        barrier()  # ours names a rank that is doing something else
        super().wait_for_everyone()

    def get_state_dict(self, model: Any, unwrap: bool = True) -> Any:
        """Whole tensors in host memory, on every rank."""
        if not is_sharded(model):
            return super().get_state_dict(model, unwrap)
        tool = "accelerator.save_model" if self._gathers_to_first else "accelerator.get_state_dict"
        keep = get_rank() == 0 or not self._gathers_to_first
        state = whole_state(self.unwrap_model(model) if unwrap else model, tool, keep=keep)
        return state if keep else None

    def save_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        with private.replaced(self, {"_gathers_to_first": True}):
            super().save_model(model, *args, **kwargs)
        if is_sharded(model):
            barrier()

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        meet("accelerator.save_state")
        models, optimizers, others = self._divided()
        every = getattr(self, private.MODELS)  # as under its FSDP, hooks get all models, but no weights of sharded ones
        hooks = {key: partial(_with_models, hook, every) for key, hook in getattr(self, private.SAVE_HOOKS).items()}
        with private.replaced(self, {**others, private.SAVE_HOOKS: hooks}):
            folder = super().save_state(*args, **kwargs)
        if models:
            save_checkpoint(os.path.join(folder, SHARDED_FOLDER), models, optimizers)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        models, optimizers, others = self._divided()
        every_model, every_optimizer = getattr(self, private.MODELS), getattr(self, private.OPTIMIZERS)

        def load(left: list[Any], folder: str) -> None:
            if not models:
                return
            if os.path.isdir(sharded := os.path.join(folder, SHARDED_FOLDER)):
                load_checkpoint(sharded, models, optimizers, rng=False)
                return
            for index, model in enumerate(every_model):  # as DDP saved them, unless a hook has taken them
                if model in left or model not in others[private.MODELS]:
                    refuse_stages(model, *FROM_DDP)
                    load_full_state_dict(model, _saved_whole(folder, index))
            left.clear()
            others[private.OPTIMIZERS][:] = every_optimizer

        with private.replaced(self, others), self.register_load_state_pre_hook(load):
            super().load_state(*args, **kwargs)
        self.data_ranks.share_random_state()  # they may have been saved in another layout

    def _divided(self) -> tuple[dict[str, Any], list[Any], dict[str, Any]]:
        """The models and optimizers for our checkpoint, and the attributes that leave accelerate the others."""
        models, optimizers = getattr(self, private.MODELS), getattr(self, private.OPTIMIZERS)
        sharded = {id(parameter) for model in models if is_sharded(model) for parameter in model.parameters()}
        ours = [optimizer for optimizer in optimizers if sharded & _trained_by(optimizer)]
        trained = sharded.union(*map(_trained_by, ours))
        chosen = {i: model for i, model in enumerate(models) if not trained.isdisjoint(map(id, model.parameters()))}
        others = {
            private.MODELS: [model for i, model in enumerate(models) if i not in chosen],
            private.OPTIMIZERS: [optimizer for optimizer in optimizers if optimizer not in ours],
        }
        return {f"model_{i}": self.unwrap_model(m) for i, m in chosen.items()}, list(map(unwrapped, ours)), others


class _Scheduler(private.require("accelerate.scheduler.AcceleratedScheduler")):  # type: ignore[misc]
    """accelerate steps a scheduler once for each batch of a step, and takes those to be as many as the ranks."""

    repeats: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not (self.step_with_optimizer and self.gradient_state.sync_gradients):
            return super().step(*args, **kwargs)  # type: ignore[no-any-return]
        for _ in range(self.repeats):
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)


def unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, private.require("accelerate.optimizer.AcceleratedOptimizer")):
        optimizer = optimizer.optimizer
    return optimizer


def _saved_whole(folder: str, index: int) -> Any:
    ending = f"_{index}" if index else ""
    if os.path.isfile(path := os.path.join(folder, f"model{ending}.safetensors")):
        return private.require("accelerate.utils.load_state_dict")(path)
    if os.path.isfile(pickled := os.path.join(folder, f"pytorch_model{ending}.bin")):
        return torch.load(pickled, "cpu", weights_only=True)
    raise FileNotFoundError(
        f"{folder} has neither {SHARDED_FOLDER}/ nor {os.path.basename(path)}. Was its save cut off?"
    )


def _trained_by(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _with_models(hook: Callable[..., None], models: list[Any], _: object, *rest: object) -> None:
    hook(models, *rest)


def _holds_only_tensors(value: object) -> bool:
    try:
        _each_tensor(lambda tensor: tensor, value, error_on_other_type=True)
    except TypeError:
        return False
    return True
