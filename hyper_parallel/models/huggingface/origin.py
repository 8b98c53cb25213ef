"""What came with a model's weights, and goes with them into an export: its config's other keys, and its other files."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hyper_parallel.errors import CheckpointError, listed
from hyper_parallel.models.config import LlamaConfig
from hyper_parallel.models.huggingface.config import format_of, from_hf_config, to_hf_config
from hyper_parallel.models.huggingface.expert_files import Readable
from hyper_parallel.models.huggingface.source import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    Source,
    hf_library,
    is_of_tokenizer,
    token_ids,
)
from hyper_parallel.models.huggingface.tokenizer import settings_of
from hyper_parallel.platform import Module, modules
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.transport.wire import Json

SOURCE_ATTRIBUTE = "_hyper_parallel_source"

# Weights in any format, and their indexes: in an export they would be the model as it was before training.
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".tflite"}
_MOST_BYTES = 64 << 20


def origin_of(model: Module) -> Source | None:
    """Where we, or else transformers, loaded it from."""
    for _, module in named_modules(modules, model):
        if loaded := vars(module).get(SOURCE_ATTRIBUTE):
            return Source(*loaded)
    config = getattr(model, "config", None)
    return still_there(getattr(config, "name_or_path", None), getattr(config, "_commit_hash", None))


def still_there(name: str | None, revision: str | None = None, *, offline: bool = True) -> Source | None:
    """A model's folder, or what the hub or its cache has of it."""
    with contextlib.suppress(OSError, ValueError, ImportError):
        if name and (source := Source(name, revision, cached=True, offline=offline)).config():
            return source
    return None


def weights_of(source: Source | None) -> Mapping[str, Readable] | None:
    with contextlib.suppress(OSError, ValueError, CheckpointError):
        return Source(source.name, source.revision, offline=True).weights() if source else None
    return None


def llama_config(config: LlamaConfig, source: Source | None, ids: Json) -> Json:
    """With every key of the source's that leaves the model as it is. Token `ids` go before the source's own."""
    given = source.config() if source else {}
    family = given.get("model_type")
    exported = to_hf_config(config, family)
    own = to_hf_config(from_hf_config(exported, "the model"), family)
    fixed = "model_type", "architectures", *["router_aux_loss_coef"] * bool(exported.get("router_aux_loss_coef"))
    fixed += format_of(config).never_copied
    for key, value in given.items():
        is_stale = key == "layer_types" and len(value or ()) != config.num_hidden_layers
        with contextlib.suppress(ValueError):
            same = to_hf_config(from_hf_config(wider := {**exported, key: value}, "the model"), family) == own
            exported = wider if same and not (is_stale or key in fixed) else exported
    layers = ({key: given.get(key) for key in token_ids(None)}, {"pad_token_id": config.pad_token_id}, ids)
    return token_ids(None) | exported | {key: id_ for each in layers for key, id_ in each.items() if id_ is not None}


def with_other_files(files: Mapping[str, bytes], source: Source | None) -> dict[str, bytes]:
    """A tokenizer's `files`, and all else that is beside the weights, such as a licence or a processor's config."""
    others = {name: path.read_bytes() for name, path in _other_files(source)} if source else {}
    if GENERATION_CONFIG in files and others.get(GENERATION_CONFIG) not in (None, files[GENERATION_CONFIG]):
        ids = {key: value for key, value in settings_of(files, GENERATION_CONFIG).items() if key in token_ids(None)}
        others[GENERATION_CONFIG] = as_json(settings_of(others, GENERATION_CONFIG) | ids)
    return {**files, **{name: content for name, content in others.items() if not (files and is_of_tokenizer(name))}}


def with_sampling(files: dict[str, bytes], model: Any) -> dict[str, bytes]:
    """What a transformers model's `generation_config` says goes before the file that it came with."""
    if (live := getattr(model, "generation_config", None)) is None:
        return files
    stored, own = settings_of(files, GENERATION_CONFIG), json.loads(live.to_json_string())
    if stored and any(SOURCE_ATTRIBUTE in vars(module) for _, module in named_modules(modules, model)):
        unread = json.loads(type(live).from_model_config(model.config).to_json_string())  # we loaded only weights
        own = stored | {key: value for key, value in own.items() if value != unread.get(key)}
    return files if own == stored else files | {GENERATION_CONFIG: as_json(own)}


def as_json(content: Json) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _other_files(source: Source) -> Iterator[tuple[str, Path]]:
    folder, too_large = source.folder or _downloaded(source), []
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "__")) or entry.name in (CONFIG, ADAPTER_CONFIG):
            continue
        paths = [Path(root, name) for root, _, names in os.walk(entry) for name in names] if entry.is_dir() else [entry]
        if any(_WEIGHTS.intersection(path.suffixes) for path in paths):  # a folder, too, goes as a whole or not at all
            continue
        paths = [path for path in paths if path.is_file()]
        if sum(path.stat().st_size for path in paths) > _MOST_BYTES:
            too_large.append(entry.name)
        else:
            yield from ((path.relative_to(folder).as_posix(), path) for path in paths)
    if too_large:
        warnings.warn(f"The export leaves out {listed(too_large)} of {source.name}, of over 64 MiB.", stacklevel=2)


def _downloaded(source: Source) -> Path:
    with contextlib.suppress(Exception):  # offline, those in the cache are all there are
        hub = hf_library("huggingface_hub", "A hub name")
        for entry in () if source.is_offline else hub.list_repo_tree(source.name, revision=source.revision):
            if getattr(entry, "size", _MOST_BYTES) < _MOST_BYTES and not _WEIGHTS & {*Path(entry.path).suffixes}:
                source.file(entry.path)
    config = source.file(CONFIG)
    assert config is not None
    return config.parent
