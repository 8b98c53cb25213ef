"""The models that `model.name` chooses between."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from hyper_parallel.models import Llama, LlamaConfig, MoE, MoEConfig
from hyper_parallel.platform.api import Tensor
from hyper_parallel.trainer.config import Config, ModelConfig
from hyper_parallel.trainer.transformers_model import new_transformers_model, transformer_blocks


def architecture(model: ModelConfig) -> LlamaConfig:
    """Only the keys that this kind of model has."""
    kind = MoEConfig if model.name == "moe" else LlamaConfig
    return kind(**model.model_dump(include=set(kind.model_fields)))


def new_model(config: Config, layers: Iterable[int] | None = None, first: bool = True, last: bool = True) -> Any:
    """The model, or some layers of it, unsharded. Under `init_empty_weights` it takes no memory."""
    if config.model.name == "hf":
        return new_transformers_model(config.model)
    kind = MoE if config.model.name == "moe" else Llama
    return kind(architecture(config.model), seed=config.train.seed, layers=layers, first=first, last=last)


def layers_of(model: Any) -> list[Any]:
    return list(model.model.layers if isinstance(model, Llama) else transformer_blocks(model))


def logits_of(model: Any, input_ids: Tensor, **extras: Tensor) -> Tensor:
    logits: Tensor = (
        model(input_ids, **extras) if isinstance(model, Llama) else model(input_ids, use_cache=False).logits
    )
    return logits


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Turns off the dropout of a transformers model. Ours drops nothing unless it is given keys."""
    if isinstance(model, Llama):
        yield
        return
    model.eval()
    try:
        yield
    finally:
        model.train()
