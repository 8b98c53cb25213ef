"""`model.lora`: the adapters of a run, their first values, and the frozen base below them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.core.params import load_value
from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.models.huggingface.hub_layout import name_in_base
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.models.lora.layers import add_adapters, first_factor, store_frozen_as
from hyper_parallel.models.lora.settings import stored_settings
from hyper_parallel.models.spec import ModelSpec, Part
from hyper_parallel.models.transformers_spec import TransformersSpec
from hyper_parallel.nn import Init
from hyper_parallel.optim.weight_kinds import whole_shape
from hyper_parallel.platform import Module, memory, modules
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.trainer.config import Config

_DRAWN_BY_PEFT = re.compile(r"(.*)\.(lora_A|lora_embedding_B)\.default(\.weight)?")


def with_starting_adapter(config: Config) -> Config:
    """An adapter, in `lora.adapter_path` or as `weights_path`, gives the keys that the config leaves out."""
    model, lora = config.model, config.model.lora
    base, path = model.weights_path, lora.adapter_path
    with as_usage_error("model.weights_path: "):
        if base is not None and path is None and Source(base).adapter():
            base, path = None, base
    if path is None:
        return config
    with as_usage_error("model.lora.adapter_path: "):
        stored = stored_settings(Source(path))
    if not (base := base or stored["base_model_name_or_path"]):
        raise UsageError(f"The adapter '{path}' does not name its base. Set model.weights_path and lora.adapter_path.")
    found = {"r": stored["r"], "alpha": stored["lora_alpha"]}
    for key, value in found.items():
        if (given := getattr(lora, key)) and given != value:
            raise UsageError(f"model.lora.{key} is {given:g}, but {value:g} in '{path}'. Leave it out.")
    found |= {"adapter_path": path} | (
        {} if "dropout" in lora.model_fields_set else {"dropout": stored["lora_dropout"]}
    )
    return config.with_values({"model.weights_path": base, "model.lora": found})


def add_lora(model: Module, config: Config, spec: ModelSpec, part: Part) -> None:
    """To a model or a stage that has just been built."""
    lora = config.model.lora
    if lora.is_on and not spec.takes_lora:
        with as_usage_error("model.lora: ", TypeError):
            add_adapters(model, lora, config.train.seed, part.first and part.last)
    if lora.base_dtype != "float32":
        store_frozen_as(model, lora.base_dtype)


def redraw_adapters(parts: Sequence[Module], config: Config) -> None:
    """PEFT's own draws would depend on the pipeline's stages. These are the values that our layers start with."""
    for name, factor in (pair for part in parts for pair in named_parameters(modules, part)):
        if config.model.name == TransformersSpec.name and (match := _DRAWN_BY_PEFT.fullmatch(name)):
            shape, seed, layer = whole_shape(factor), config.train.seed, name_in_base(match[1])
            init = first_factor(seed, layer, math.prod(shape[1:])) if match[2] == "lora_A" else Init(seed, layer, 1)
            load_value(factor, memory.from_numpy((init / match[2]).normal(shape), "cpu"))


def leaves_base_out(config: Config, spec: ModelSpec, resumed: Checkpoint | None) -> bool:
    """Of its checkpoints. A run that began with whole ones keeps to them, since its base's files may be gone."""
    has_files = config.model.lora.is_on and config.model.weights_path is not None
    is_ours = isinstance(spec, TransformersSpec) or not spec.takes_lora
    return has_files and is_ours and (resumed is None or bool(resumed.manifest.base))
