"""PEFT's adapter_config.json, which also says how each of our adapters is sized and scaled."""

from __future__ import annotations

import math
import re
from typing import Any

from hyper_parallel.models.config import LoraConfig
from hyper_parallel.models.huggingface.source import ADAPTER_CONFIG, CONFIG, Source
from hyper_parallel.platform import Module
from hyper_parallel.transport.wire import Json

SETTINGS = "_hyper_parallel_lora"  # on a model with adapters of ours
_OURS: Json = {
    "r": 8,
    "lora_alpha": 8,
    "lora_dropout": 0.0,
    "use_rslora": False,
    "rank_pattern": {},
    "alpha_pattern": {},
    "base_model_name_or_path": None,
    "revision": None,
}
_PLACES = "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"
# These change nothing that an adapter computes, or only beside a key that is refused.
_IDLE = {*_PLACES, "peft_type", "peft_version", "task_type", "inference_mode", "auto_mapping", "runtime_config"}
_IDLE |= {"init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "fan_in_fan_out"}
_LEAVE_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


def settings_of(model: Module) -> Json | None:
    found: Json | None = vars(model).get(SETTINGS)
    return found


def new_settings(lora: LoraConfig) -> Json:
    return _OURS | {"r": lora.r, "lora_alpha": lora.lora_alpha, "lora_dropout": lora.dropout}


def stored_settings(source: Source) -> Json:
    """All that the file has, after checking what any way of reading it needs."""
    if (given := source.adapter()) is None:
        found = "holds a whole model" if source.file(CONFIG) else f"has no {ADAPTER_CONFIG}"
        raise FileNotFoundError(f"{source.name} {found}. Name a folder with just an adapter, as PEFT saves it.")
    given = _OURS | {key: value for key, value in given.items() if value is not None}
    if str(kind := given.get("peft_type", "LORA")).upper() != "LORA":
        raise ValueError(f"{source.name} is an adapter of the kind {kind}, and only LoRA is read.")
    if (start := given.get("init_lora_weights")) not in _LEAVE_THE_BASE:
        raise ValueError(
            f"{source.name} began with init_lora_weights {start}, which changes the base too. Have PEFT convert it to "
            "plain LoRA, or merge it."
        )
    if given.get("trainable_token_indices"):
        raise ValueError(
            f"{source.name} has trainable_token_indices, for which PEFT needs the whole embedding. Open it with PEFT "
            "in your own loop, or merge it first."
        )
    for key, patterns, kinds in ("r", "rank_pattern", (int,)), ("lora_alpha", "alpha_pattern", (int, float)):
        for value in (
            [given[key], *given[patterns].values()] if isinstance(given[patterns], dict) else [given[patterns]]
        ):
            if not (type(value) in kinds and 0 < value < math.inf):
                raise ValueError(
                    f"In the {ADAPTER_CONFIG} of {source.name}, {key} and the values of {patterns} must be "
                    f"{'whole ' * (key == 'r')}numbers over 0, not {value!r:.40}."
                )
    if type(rate := given["lora_dropout"]) not in (int, float) or not 0 <= rate < 1:
        raise ValueError(f"The lora_dropout of {source.name} must be a number from 0 to under 1, not {rate!r:.40}.")
    return given


def plain_settings(source: Source) -> Json:
    """For our layers. Any other key that is on, a future one too, might change what the adapter computes."""
    given = stored_settings(source)
    if odd := odd_keys(given):
        raise ValueError(
            f"{source.name} has {odd[0]} {given[odd[0]]!r:.60}, and our models take plain LoRA only. If that is "
            "a key of PEFT's, use it on the transformers model, as model.name: hf does. Otherwise remove it."
        )
    return {key: given[key] for key in _OURS}


def odd_keys(settings: Json) -> list[str]:
    """Those that are on, and are not of plain LoRA."""
    return [key for key, value in settings.items() if key not in (*_OURS, *_IDLE) and value and value != "none"]


def computing_keys(settings: Json) -> Json:
    """What decides the output, given the factors."""
    sizes = "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"
    return {key: settings[key] for key in (*sizes, *odd_keys(settings)) if settings.get(key)}


def is_targeted(settings: Json, path: str) -> bool:
    """Whether PEFT would adapt this linear layer. It passes over factors that the config has no place for."""
    targets, layers = settings.get("target_modules"), settings.get("layers_to_transform")
    if _names(settings.get("exclude_modules"), path):
        return False
    if not targets or targets == "all-linear" or (isinstance(targets, list) and path in targets):
        return True
    number = re.search(r"\.(\d+)\.", path)
    numbers = [] if layers is None or isinstance(targets, str) else layers if isinstance(layers, list) else [layers]
    return _names(targets, path) and (not numbers or (number is not None and int(number[1]) in numbers))


def _names(given: object, path: str) -> bool:
    if isinstance(given, str):
        return _matches(given, path, "targets")
    return isinstance(given, list) and any(f".{path}".endswith(f".{name}") for name in given)


def rank_of(settings: Json, target: str) -> int:
    return int(_for(settings, "r", "rank_pattern", target))


def scale_of(settings: Json, target: str) -> float:
    rank = rank_of(settings, target)
    return float(_for(settings, "lora_alpha", "alpha_pattern", target)) / (
        math.sqrt(rank) if settings["use_rslora"] else rank
    )


def _for(settings: Json, key: str, patterns: str, target: str) -> Any:
    """A pattern is a regular expression for the last steps of a name."""
    for pattern, value in (settings.get(patterns) or {}).items():
        if _matches(rf"(?:.*\.)?(?:{pattern})", target, patterns):
            return value
    return settings[key]


def _matches(pattern: str, name: str, where: str) -> bool:
    try:
        return re.fullmatch(pattern, name) is not None
    except re.error as error:
        raise ValueError(f"The adapter's {where}: {pattern!r:.80} is no regular expression: {error.msg}.") from None
