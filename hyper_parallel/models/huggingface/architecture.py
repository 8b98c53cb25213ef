"""Has transformers read a config, and finds the class for it and the language model in that. No remote code is run."""

from __future__ import annotations

import importlib.util
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hyper_parallel.errors import UsageError
from hyper_parallel.models.huggingface import private
from hyper_parallel.models.huggingface.hub_layout import PRIVATE
from hyper_parallel.models.huggingface.source import CONFIG, Source, hf_library
from hyper_parallel.models.huggingface.tracing import on_meta
from hyper_parallel.transport.wire import Json

_WITH_TOWERS = ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_MULTIMODAL_LM_MAPPING")
_KERNEL_KEYS = ("attn_implementation", "attn_implementation_internal", "experts_implementation")
_VERSIONS = "configuration_files"


def read_config(name: str, content: Json | None = None) -> Any:
    """That of a folder or hub model, or what a config.json with this `content` would give."""
    transformers = hf_library("transformers", "model.name hf")
    if content is None:
        content = (source := Source(name)).config()
        content = source.json(private.config_file_among(content[_VERSIONS])) if _VERSIONS in content else content
    content = {key: value for key, value in (content or {}).items() if key != _VERSIONS and not key.startswith(PRIVATE)}
    if not isinstance(kind := content.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
        advice = "Code that comes with a model is never run." if content.get("auto_map") else "Upgrade it."
        raise ValueError(f"This version of transformers has no model_type {kind!r}. {advice}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(_as_we_run_it(content)), encoding="utf-8")
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each family refuses in its own way
            raise ValueError(f"transformers cannot read the config of {name}. {error}") from None
    config.name_or_path = name
    return config


def model_of(config: Any) -> Any:
    """In float32. A model with towers for images or sound is built whole, so that nothing of it is lost."""
    kind = _class_of(config)
    if kind.config_class is type(text := config.get_text_config()) and text is not config:
        text.name_or_path, config = config.name_or_path, text
    try:
        return private.build(kind, config, dtype="float32")
    except (ImportError, UsageError):
        raise
    except Exception as error:
        raise ValueError(f"transformers cannot build a {kind.__name__} from this config. {error!r}") from error


def without_memory(config: Any) -> Any:
    with on_meta().device:
        return model_of(config)


def towers_of(model: Any) -> list[str]:
    """The outermost modules that text does not pass through, and the parameters beside them."""
    if (text := model.config.get_text_config()) is model.config:
        return []
    bodies = [module for module in model.modules() if type(getattr(module, "config", None)) is type(text)]
    parts = (*bodies, model.get_input_embeddings(), model.get_output_embeddings())
    used = {id(weight) for part in parts if part is not None for weight in part.parameters()}

    def unused(module: Any, path: str) -> Iterator[str]:
        yield from (path + name for name, weight in module.named_parameters(recurse=False) if id(weight) not in used)
        for name, child in module.named_children():
            if used.intersection(weights := list(map(id, child.parameters()))):
                yield from unused(child, f"{path}{name}.")
            elif weights:
                yield path + name

    return list(unused(model, "")) if bodies else []


def is_within(name: str, modules: list[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def decoder_layers(model: Any) -> tuple[str, Any]:
    """The name of the language model's largest list of modules, and the list."""
    towers = towers_of(model)
    lists = [
        (name, module)
        for name, module in model.named_modules()
        if type(module).__name__ == "ModuleList" and not is_within(name, towers)
    ]
    deep = [pair for pair in lists if any(True for entry in pair[1] for _ in entry.children())]  # not a list of tables
    return max(deep or lists, key=lambda pair: sum(p.numel() for p in pair[1].parameters()), default=("", ()))


def _class_of(config: Any) -> Any:
    transformers = hf_library("transformers", "model.name hf")
    has_towers = config.get_text_config() is not config and not config.is_encoder_decoder
    tables = (getattr(transformers, name, {}) for name in ("MODEL_FOR_CAUSAL_LM_MAPPING", *_WITH_TOWERS * has_towers))
    if not (kinds := [table[type(config)] for table in tables if type(config) in table]):
        raise ValueError(
            f"A {config.model_type} model does not predict the next token, so the trainer cannot train it."
        )
    named = config.architectures or ()
    return max(kinds, key=lambda kind: (kind.__name__ in named, kind.config_class is type(config)))


def _as_we_run_it(content: Json) -> Json:
    """Without kernels that transformers would download and run, and with outputs by name."""
    return {
        key: _as_we_run_it(value) if isinstance(value, dict) else value
        for key, value in content.items()
        if not (key.lstrip("_") in _KERNEL_KEYS and not _is_here(value)) and key not in ("return_dict", "torchscript")
    }


def _is_here(kernel: object) -> bool:
    if kernel == "flash_attention_2":
        return importlib.util.find_spec("flash_attn") is not None
    return kernel in ("eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")
