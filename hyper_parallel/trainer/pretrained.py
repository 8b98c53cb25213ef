"""Completes a config from the pretrained model and the tokenizer that it names. It needs no ranks or framework."""

from __future__ import annotations

import importlib.util
from typing import Any

from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.models import LlamaConfig, MoEConfig
from hyper_parallel.models.huggingface.config import from_hf_config
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.trainer.config import FREE_MODEL_KEYS, Config, ModelConfig
from hyper_parallel.trainer.tokenizer import tokenizer_of


def with_model_shape(config: Config) -> Config:
    """The weights decide the shape. Without any, the tokenizer decides `vocab_size`, unless that is given."""
    model = config.model
    if model.name == "hf":
        return _for_transformers(config)
    if model.weights_path is not None:
        return config.with_values({"model": _shape_in(model, _stored_config(model.weights_path))})
    if model.tokenizer_path is not None and "vocab_size" not in model.model_fields_set:
        return config.with_values({"model.vocab_size": tokenizer_of(model).size})
    return config


def fetch_weights(model: ModelConfig) -> None:
    """Download them if need be, and check the files' headers."""
    if model.weights_path is not None:
        with as_usage_error("model.weights_path: "):
            Source(model.weights_path).weights()


def _stored_config(name: str) -> dict[str, Any]:
    with as_usage_error("model.weights_path: "):
        return Source(name).config()


def _shape_in(model: ModelConfig, content: dict[str, Any]) -> dict[str, Any]:
    with as_usage_error("model.weights_path: "):
        stored = from_hf_config(content, str(model.weights_path))
    shape = stored.model_dump(exclude=FREE_MODEL_KEYS & model.model_fields_set)
    shape["name"] = "moe" if isinstance(stored, MoEConfig) else "llama"
    same = {"num_key_value_heads": stored.kv_heads, "head_dim": stored.head_size}
    for key in shape:
        if key in model.model_fields_set and (given := getattr(model, key)) not in (
            shape[key],
            same.get(key, shape[key]),
        ):
            raise UsageError(
                f"model.{key} is {given}, but {shape[key]} in '{model.weights_path}'. Leave the model's shape out of "
                "the config: it comes with the weights."
            )
    return shape


def check_transformers_backend(backend: str) -> None:
    """It checks the user's choice before any framework is loaded, so there is no Platform to ask."""
    if backend == "mindspore":
        raise UsageError(
            "transformers runs on torch only. Choose that backend, or train a Llama, Mistral or Qwen as "
            "model.name: llama."
        )


def _for_transformers(config: Config) -> Config:
    model = config.model
    if model.weights_path is None:
        raise UsageError("model.name hf needs model.weights_path: a Hugging Face folder or hub name.")
    check_transformers_backend(config.train.backend)
    for library, extra in {"transformers": "hf", **({"peft": "lora"} if model.lora.r else {})}.items():
        if importlib.util.find_spec(library) is None:
            raise UsageError(f"This model needs {library}, which is not installed. Install the `{extra}` extra.")
    stored = _stored_config(model.weights_path)
    shape = {"vocab_size": stored.get("vocab_size", model.vocab_size)}
    for key, field in LlamaConfig.model_fields.items():
        if getattr(model, key) not in (field.default, shape.get(key, field.default)):
            raise UsageError(f"model.{key} means nothing to an hf model, which takes all from its config.json.")
    if isinstance(limit := stored.get("n_positions"), int) and config.data.max_seq_len > limit:
        raise UsageError(f"'{model.weights_path}' has only {limit} positions. Lower data.max_seq_len.")
    return config.with_values({"model": shape, "train.backend": "torch"})
