"""Builds this rank's parts of a model. With `deferred_init`, no rank ever holds it whole."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np

from hyper_parallel.composition.order import Sharding, recompute_and_shard
from hyper_parallel.core.deferred_init import init_empty_weights, materialize
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.errors import UsageError, as_usage_error, listed
from hyper_parallel.fsdp.module import FSDPModule
from hyper_parallel.fsdp.policies import MixedPrecisionPolicy
from hyper_parallel.models.huggingface.load import load_in_turn
from hyper_parallel.models.spec import ModelSpec, Part, Splitting, get_model_spec
from hyper_parallel.platform import Module, get_platform, memory, modules, platform_for
from hyper_parallel.platform.common.collectives import even_ranges
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.lora import add_lora, redraw_adapters
from hyper_parallel.trainer.parallel_dims import ParallelDims


def new_model(config: Config, spec: ModelSpec | None = None, part: Part | None = None) -> Module:
    """The model, or a part of it, unsharded. Under `init_empty_weights` it takes no memory."""
    spec = spec or get_model_spec(config.model.name)
    part = part or Part(range(config.model.num_hidden_layers), True, True)
    platform_for(model := spec.build(spec.configure(config.model), part, config.train.seed))
    add_lora(model, config, spec, part)
    modules.set_training(model, True)
    return model


def stage_parts(config: Config) -> list[Part]:
    """Layers that are left over go to the early stages, since the last one also runs the head and the loss."""
    sizes = config.train.accelerator
    runs = even_ranges(config.model.num_hidden_layers, sizes.pp * sizes.stages_per_rank)
    return [Part(run, index == 0, index == len(runs) - 1) for index, run in enumerate(runs)]


def unsharded_part(config: Config, spec: ModelSpec, part: Part | None = None) -> Module:
    seed_generators(spec, config.train.seed)
    if not spec.deferred_init:
        return materialize(new_model(config, spec, part), device="cpu")
    with init_empty_weights():
        return new_model(config, spec, part)


def build_part(
    config: Config, spec: ModelSpec, meshes: ParallelDims, part: Part, whole: Module | None, recomputed: int | None
) -> Module:
    """Split, recomputed and sharded, in that order. If it is deferred, `fill_weights` gives it values."""
    train, model = config.train, unsharded_part(config, spec, part)
    if whole is not None and not spec.deferred_init:  # a stage's own draws would depend on the layout
        values = {each.name: each.tensor for each in named_tensors(whole, repeats=True)}
        for each in named_tensors(model):
            if each.name in values and values[each.name].shape == each.tensor.shape:
                memory.write(each.tensor, values[each.name])
    sizes, recompute, precision = train.accelerator, train.gradient_checkpointing, train.mixed_precision
    splitting = Splitting(sizes.cp_mode, sizes.sequence_parallel, sizes.ep_chunks, train.fused_loss and part.last)
    spec._apply_plans(model, meshes.axes, splitting)
    _check_keywords(config, spec, model)
    policy = MixedPrecisionPolicy(*(precision.param_dtype, precision.reduce_dtype) if precision.enabled else ())
    if config.model.lora.base_dtype != "float32" and not precision.enabled:
        policy = MixedPrecisionPolicy("float32")
    sharding = Sharding(
        recompute.mode,
        recompute.swap_inputs,
        policy,
        reshard_after_forward=sizes.reshard_after_forward,
        recomputed_layers=recomputed,
    )
    recompute_and_shard(model, spec, meshes.axes, sharding)
    cast(FSDPModule, model).set_gradient_divide_factor(1)  # the loss is already divided by the tokens of all ranks
    return model


def tied_weights(config: Config, spec: ModelSpec, whole: Module) -> list[dict[str, str]]:
    """For each stage, the weights of the whole model that another stage has too: by their first name, its own."""
    firsts = dict[int, str]()
    labels = {name: firsts.setdefault(id(p), name) for name, p in named_parameters(modules, whole, repeats=True)}
    stages = (unsharded_part(config, spec, part) for part in stage_parts(config))
    held = [{labels.get(name, name): name for name, _ in named_parameters(modules, s, repeats=True)} for s in stages]
    holders = Counter(itertools.chain(*held))
    if odd := sorted(holders.keys() ^ firsts.values()):
        raise UsageError(
            f"The whole {spec.name} model and its pipeline stages differ in {listed(odd, most=3)}. Let `build` make "
            "just the layers of its `part`, under the names that they have in the whole, as LayerList({3: ...}) does."
        )
    return [{label: name for label, name in own.items() if holders[label] > 1} for own in held]


def fill_weights(parts: Sequence[Module], config: Config, *, blank: bool = False) -> None:
    """Give this rank's parts their first values, or zeros for a checkpoint to overwrite."""
    adapter = config.model.lora.adapter_path
    if config.model.weights_path is not None and not blank:
        sources = [(path, None) for path in (config.model.weights_path, adapter) if path is not None]
        with as_usage_error(f"model.weights_path{' or lora.adapter_path' * bool(adapter)}: "):
            everyone = ObjectCollectives("loading pretrained weights")
            load_in_turn(everyone, list(parts), sources, True, config.train.device)
    for part in parts:
        materialize(part, device=config.train.device, init=False if blank else None)
    if config.model.lora.r and not (blank or adapter):
        redraw_adapters(parts, config)


def seed_generators(spec: ModelSpec, seed: int) -> None:
    """For a model whose initializers and dropout draw from the global ones."""
    if spec._may_draw:
        for set_seed in (random.seed, np.random.seed, get_platform().device.manual_seed):
            set_seed(seed % 2**32)


def _check_keywords(config: Config, spec: ModelSpec, model: Module) -> None:
    """A forward that cannot be told would train on, with wrong positions or without dropout."""
    reasons = {
        "position_ids": config.train.accelerator.cp > 1 and "Under cp a rank holds scattered tokens",
        "dropout_keys": config.model.hidden_dropout and spec.seeds_itself and "model.hidden_dropout is set",
    }
    for name, reason in reasons.items() if type(spec).keywords is ModelSpec.keywords else ():
        if reason and not spec.keywords(model, {name: memory.zeros((1, 1), "int64", "cpu")}):
            raise UsageError(
                f"{reason}, but the forward of the {spec.name} model takes no `{name}`. Add that argument, or hand it "
                "over in its ModelSpec's `keywords`."
            )
