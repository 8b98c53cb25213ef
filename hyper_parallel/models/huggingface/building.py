"""Builds the transformers model that a config's `model` section names."""

from __future__ import annotations

import importlib.util
from typing import Any

from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.models.config import ModelConfig, MoEConfig
from hyper_parallel.models.huggingface.architecture import (
    decoder_layers,
    is_within,
    model_of,
    read_config,
    towers_of,
    without_memory,
)
from hyper_parallel.models.huggingface.lora import with_lora
from hyper_parallel.transport.wire import Json
from hyper_parallel.versions import blaming


def stored_shape(settings: ModelConfig, max_seq_len: int) -> dict[str, object]:
    """The keys of the `model` section that follow from `weights_path`."""
    if settings.weights_path is None:
        raise UsageError("model.name hf needs model.weights_path: a Hugging Face folder or hub name.")
    needed = {"torch": "torch", "transformers": "hf", **({"peft": "lora"} if settings.lora.r else {})}
    for library, extra in needed.items():
        if importlib.util.find_spec(library) is None:
            raise UsageError(f"This model needs {library}, which is not installed. Install the `{extra}` extra.")
    with as_usage_error("model.weights_path: "):
        model = without_memory(read_config(settings.weights_path))
    text = model.config.get_text_config()
    head = getattr(model.get_output_embeddings(), "out_features", None)  # some are narrower than the embedding
    sizes = [size for size in (getattr(text, "vocab_size", None), head) if size]
    shape: dict[str, object] = {"vocab_size": min(sizes, default=settings.vocab_size)}
    shape["num_hidden_layers"] = len(decoder_layers(model)[1]) or 1
    for key, field in (*MoEConfig.model_fields.items(), ("args", ModelConfig.model_fields["args"])):
        if getattr(settings, key) not in (field.default, shape.get(key, field.default)):
            raise UsageError(f"model.{key} means nothing to an hf model, which takes all from its config.json.")
    if isinstance(limit := getattr(text, "n_positions", None), int) and max_seq_len > limit:
        raise UsageError(f"'{settings.weights_path}' has only {limit} positions. Lower data.max_seq_len.")
    return shape


def new_transformers_model(settings: ModelConfig, content: Json | None = None) -> Any:
    """`content` is that of config.json; by default, the one in `weights_path`. Only the language model is trainable."""
    with as_usage_error("model.weights_path: "):
        model = model_of(read_config(str(settings.weights_path), content))
    towers = towers_of(model)
    for name, weight in model.named_parameters():
        if is_within(name, towers):
            weight.requires_grad_(False)
    with blaming("peft"):
        return (with_lora(model, settings, towers) if settings.lora.r else model).train()
