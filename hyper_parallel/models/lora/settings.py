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
# These say where the adapters are, which their tensors show too, or matter only beside a key that is refused.
_IDLE = {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"}
_IDLE |= {"peft_type", "peft_version", "task_type", "inference_mode", "auto_mapping", "runtime_config"}
_IDLE |= {"init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "fan_in_fan_out"}
_LEAVE_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


def settings_of(model: Module) -> Json | None:
    found: Json | None = vars(model).get(SETTINGS)
    return found


def new_settings(lora: LoraConfig) -> Json:
    return _OURS | {"r": lora.r, "lora_alpha": lora.alpha or 2 * lora.r, "lora_dropout": lora.dropout}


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
    for key, patterns, kinds in ("r", "rank_pattern", (int,)), ("lora_alpha", "alpha_pattern", (int, float)):
        values = [given[key], *given[patterns].values()] if isinstance(given[patterns], dict) else [None]
        if not all(type(value) in kinds and 0 < value < math.inf for value in values):  # type: ignore[operator]
            raise ValueError(f"The {key} and {patterns} in the {ADAPTER_CONFIG} of {source.name} must be over 0.")
    if type(given["lora_dropout"]) not in (int, float) or not 0 <= given["lora_dropout"] < 1:
        raise ValueError(f"The lora_dropout in the {ADAPTER_CONFIG} of {source.name} must be from 0 to under 1.")
    return given


def plain_settings(source: Source) -> Json:
    """For our layers. Any other key that is on, a future one too, might change what the adapter computes."""
    given = stored_settings(source)
    for key, value in given.items():
        if key not in (*_OURS, *_IDLE) and value and value != "none":
            raise ValueError(
                f"{source.name} has {key} {value!r:.60}, and our models take plain LoRA only. Use PEFT on the "
                "transformers model, as model.name: hf does."
            )
    return {key: given[key] for key in _OURS}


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
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", target):
                return value
        except re.error as error:
            raise ValueError(f"{pattern!r} in the adapter's {patterns} is no regular expression: {error}.") from None
    return settings[key]
