"""From a config to a model that is not yet split in any way."""

from __future__ import annotations

from collections.abc import Iterable

from hyper_parallel.models import Llama, LlamaConfig, MoE, MoEConfig
from hyper_parallel.trainer.config import Config, ModelConfig


def architecture(model: ModelConfig) -> LlamaConfig:
    """Only the keys that this kind of model has."""
    kind = MoEConfig if model.name == "moe" else LlamaConfig
    return kind(**model.model_dump(include=set(kind.model_fields)))


def new_model(config: Config, layers: Iterable[int] | None = None, first: bool = True, last: bool = True) -> Llama:
    kind = MoE if config.model.name == "moe" else Llama
    return kind(architecture(config.model), seed=config.train.seed, layers=layers, first=first, last=last)
