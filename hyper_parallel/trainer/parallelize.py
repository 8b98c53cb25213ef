"""Builds a model that no rank ever holds whole."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hyper_parallel.errors import as_usage_error
from hyper_parallel.fsdp import MixedPrecisionPolicy, fully_shard, init_empty_weights, materialize
from hyper_parallel.models import Llama, load_pretrained
from hyper_parallel.models.llama_plan import context_parallel_plan, expert_parallel_plan, tensor_parallel_plan
from hyper_parallel.recompute import apply_activation_checkpointing
from hyper_parallel.runtime import get_rank
from hyper_parallel.tensor_parallel import parallelize_module
from hyper_parallel.trainer.architectures import layers_of, new_model
from hyper_parallel.trainer.config import AcceleratorConfig, Config, TrainConfig
from hyper_parallel.trainer.meshes import Meshes
from hyper_parallel.trainer.transformers_model import seed_transformers


def build_part(
    config: Config, meshes: Meshes, layers: Iterable[int] | None = None, first: bool = True, last: bool = True
) -> Any:
    """The model, or some layers of it, with no values yet: see `fill_weights`."""
    train = config.train
    with init_empty_weights():
        model = new_model(config, layers, first, last)
    _split(model, train.accelerator, meshes)
    recompute = train.gradient_checkpointing
    if recompute.activation_checkpoint != "off":
        apply_activation_checkpointing(model, recompute.activation_checkpoint, swap_inputs=recompute.swap_inputs)
    _shard(model, train, meshes)
    return model


def fill_weights(parts: Sequence[Any], config: Config, *, blank: bool = False) -> None:
    """Give this rank's parts their first values, or zeros for a checkpoint to overwrite."""
    model, train = config.model, config.train
    if model.name == "hf":
        seed_transformers(train.seed)
    if model.weights_path is not None and not blank:
        with as_usage_error("model.weights_path: "):
            load_pretrained(list(parts), model.weights_path, device=train.device)
    for part in parts:
        materialize(part, device=train.device, init=False if blank else None)
    if model.name == "hf":
        seed_transformers(train.seed + 1 + get_rank())  # ranks must not drop the same elements


def _split(model: Llama, sizes: AcceleratorConfig, meshes: Meshes) -> None:
    if sizes.tp > 1:
        plan = tensor_parallel_plan(model, sequence_parallel=sizes.sequence_parallel)
        parallelize_module(model, meshes.world["tp"], plan)
    if sizes.cp > 1:
        plan = context_parallel_plan(model, sizes.cp_mode, balanced_inputs=True, tensor_parallel_size=sizes.tp)
        parallelize_module(model, meshes.world["cp"], plan)
    if meshes.experts and len(model.model.layers):
        parallelize_module(model, meshes.experts, expert_parallel_plan(model, chunks=sizes.ep_chunks))


def _shard(model: Any, train: TrainConfig, meshes: Meshes) -> None:
    options: dict[str, Any] = {"mesh": meshes.weights}
    if (precision := train.mixed_precision).enabled:
        options["mp_policy"] = MixedPrecisionPolicy(precision.param_dtype, precision.reduce_dtype)
    for layer in layers_of(model):
        own = {**options, "reshard_after_forward": train.accelerator.reshard_after_forward}
        if meshes.experts:
            fully_shard(layer.mlp.experts, **{**own, "mesh": meshes.expert_weights})
        fully_shard(layer, **own)
    # Backward starts with the head, so freeing it after forward would save nothing.
    fully_shard(model, reshard_after_forward=False, **options)
    model.set_gradient_divide_factor(1)  # the loss is already divided by the tokens of all ranks
