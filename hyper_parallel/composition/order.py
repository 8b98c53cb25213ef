"""Splits a model, recomputes it and shards it, in that order. `parallelize` and the trainer both do so here."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import cast

from hyper_parallel.core.axes import Axes
from hyper_parallel.fsdp.api import fully_shard
from hyper_parallel.fsdp.module import FSDPModule
from hyper_parallel.fsdp.policies import MixedPrecisionPolicy, OffloadPolicy
from hyper_parallel.models.spec import ModelSpec
from hyper_parallel.platform import Module
from hyper_parallel.recompute.wrap import apply_activation_checkpointing, checkpoint_wrapper


@dataclass(frozen=True)
class Sharding:
    recompute: str = "off"
    swap_inputs: bool = False
    mp_policy: MixedPrecisionPolicy = field(default_factory=MixedPrecisionPolicy)
    offload_policy: OffloadPolicy = field(default_factory=OffloadPolicy)
    reshard_after_forward: bool = True
    recomputed_layers: int | None = None  # all


def recompute_and_shard(model: Module, spec: ModelSpec, axes: Axes, options: Sharding) -> None:
    """For a model that its spec has split."""
    layers = [] if options.recomputed_layers is None else list(spec._layers(model))
    if layers or options.recomputed_layers == 0:  # a model without a list of layers is recomputed whole
        # The first, since the others' activations are gone by the time that these run again.
        for layer in layers[: options.recomputed_layers]:
            checkpoint_wrapper(layer, swap_inputs=options.swap_inputs, selective=options.recompute == "selective")
    elif options.recompute != "off":
        apply_activation_checkpointing(model, options.recompute, swap_inputs=options.swap_inputs)
    spec._computes_in(model, options.mp_policy.param_dtype)
    shard = partial(
        fully_shard,
        mp_policy=options.mp_policy,
        offload_policy=options.offload_policy,
        reshard_after_forward=options.reshard_after_forward,
    )
    for experts in list(spec._expert_modules(model)) if axes.ep else ():
        # They meet the tokens of all ranks, and not only of those that shard them.
        cast(FSDPModule, shard(experts, mesh=axes.expert_weights)).set_gradient_divide_factor(axes.weights.size())
    for block in {id(block): block for block in spec.blocks(model) if block is not model}.values():
        shard(block, mesh=axes.weights)
    # Backward starts with the head, so freeing it after forward would save nothing.
    shard(model, mesh=axes.weights, reshard_after_forward=False)
