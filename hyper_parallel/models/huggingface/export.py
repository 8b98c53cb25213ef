"""Writes a folder that transformers opens. Tensors stream through, a few megabytes at a time."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.checkpoint import Checkpoint, disk, save_checkpoint
from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.checkpoint.holdings import Models, parts_of
from hyper_parallel.checkpoint.manifest import model_key
from hyper_parallel.checkpoint.reader import PathLike, as_folder
from hyper_parallel.checkpoint.tensor_file import Outgoing, write_file
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.errors import listed
from hyper_parallel.fsdp.module import FSDPModule
from hyper_parallel.models.huggingface.config import to_hf_config
from hyper_parallel.models.huggingface.load import SOURCE_ATTRIBUTE
from hyper_parallel.models.huggingface.mixtral import as_theirs
from hyper_parallel.models.huggingface.source import (
    CONFIG,
    INDEX,
    TEMPLATES,
    WEIGHTS,
    Source,
    model_type,
    token_ids,
    tokenizer_files,
)
from hyper_parallel.models.huggingface.tokenizer import carried_over
from hyper_parallel.models.llama import Llama
from hyper_parallel.models.moe import MoE
from hyper_parallel.platform import memory
from hyper_parallel.platform.api import DTypeLike
from hyper_parallel.transport.arrays import DTYPES, FLOAT_DTYPES, Array
from hyper_parallel.transport.wire import Json

MAX_FILE_BYTES = 5_000_000_000
_BAND = 1 << 21
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ADAPTER_TENSOR = re.compile(r"\.(?:(lora_\w+)|modules_to_save)\.default")


def save_pretrained(
    model: Models,
    path: PathLike,
    *,
    tokenizer: PathLike | None = None,
    dtype: DTypeLike | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> None:
    """Write a model, sharded or not, to a new or empty folder that transformers opens. Every rank must call it.

    Args:
        model: A Llama of ours or this rank's parts of one, or a transformers model. Of a PEFT model, the adapter.
        tokenizer: A folder or hub name to copy one from (default: where the weights were loaded from).
        dtype: Of the weights in the files (default: as they are).
    """
    everyone = ObjectCollectives("exporting a model")

    def prepare() -> tuple[Path, Json, dict[str, bytes], str | None]:
        first = parts_of(model)[0][1]
        loaded = vars(first).get(SOURCE_ATTRIBUTE)
        name = _checked_dtype(None if dtype is None else memory.dtype_name(dtype))
        origin = (tokenizer, None) if tokenizer is not None else loaded
        source = Source(*origin) if origin and everyone.rank == 0 else None
        files = tokenizer_files(source) if source else {}
        if source and tokenizer is not None and not files:
            raise FileNotFoundError(f"{tokenizer} has no tokenizer.")
        config = config_of(first, source, model_type(*loaded) if loaded else None)
        return as_folder(path), config, carried_over(source, files, config) if source and files else {}, name

    folder, config, files, dtype_name = everyone.together(prepare)
    with contextlib.ExitStack() as stack:
        # Going through a checkpoint serves every layout, and no rank ever holds a whole tensor.
        staging = Path(everyone.on_first(lambda: str(stack.enter_context(_staging(folder)))))
        save_checkpoint(staging / "checkpoint", model)

        def convert() -> None:
            with stack:  # published or cleared away before any other rank goes on
                _write(Checkpoint(staging / "checkpoint"), staging, config, files, dtype_name, max_file_bytes)

        everyone.on_first(convert)


def export_checkpoint(
    checkpoint: Checkpoint,
    path: PathLike,
    config: Json,
    files: Mapping[str, bytes],
    dtype: str | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> None:
    """`config` is the content of config.json, and `files` are put beside it. It needs no ranks and no framework."""
    with _staging(as_folder(path)) as staging:
        _write(checkpoint, staging, config, files, _checked_dtype(dtype), max_file_bytes)


def config_of(model: object, source: Source | None, family: object = None) -> Json:
    if isinstance(model, Llama) and type(model).build_layer in (Llama.build_layer, MoE.build_layer):
        return {**to_hf_config(model.config, family), **token_ids(source)}
    if adapters := getattr(model, "peft_config", None):
        if list(adapters) != ["default"] or adapters["default"].peft_type != "LORA":
            raise ValueError(f"Only one LoRA adapter, named 'default', can be exported. This has {list(adapters)}.")
        return dict(json.loads(json.dumps(adapters["default"].to_dict(), default=sorted)))
    if hasattr(getattr(model, "config", None), "to_json_string"):
        return transformers_config(model)
    raise TypeError(f"transformers has no model like {type(model).__name__}. Use save_checkpoint for it.")


def transformers_config(model: Any) -> Json:
    name = next(
        cls.__name__
        for cls in type(model).__mro__
        if cls.__module__.startswith("transformers.") and not issubclass(cls, FSDPModule)
    )
    return {**json.loads(model.config.to_json_string()), "architectures": [name]}


def _checked_dtype(dtype: str | None) -> str | None:
    if dtype not in (None, *FLOAT_DTYPES):
        raise ValueError(f"dtype must be one of {', '.join(FLOAT_DTYPES)}, not {dtype}.")
    return dtype


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """A scratch folder inside `folder`. If all goes well, its files move up."""
    is_new = not folder.exists()
    disk.make_folder(folder)
    if present := next(folder.iterdir(), None):
        raise FileExistsError(f"{folder} is not empty: it has {present.name}. Export to a new folder.")
    staging = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder))
    try:
        yield staging
        _publish(staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _publish(staging: Path) -> None:
    """The config goes last: without it nothing takes the folder for a model."""
    for file in sorted(_finished(staging), key=lambda f: f.name in (CONFIG, _ADAPTER_CONFIG)):
        file.rename(staging.parent / file.name)
    disk.sync_folder(staging.parent)


def _finished(staging: Path) -> Iterator[Path]:
    return (path for path in staging.iterdir() if path.is_file() or path.name == TEMPLATES)


def _write(
    checkpoint: Checkpoint,
    folder: Path,
    config: Json,
    files: Mapping[str, bytes],
    dtype: str | None,
    max_file_bytes: int,
) -> None:
    is_adapter, texts = "peft_type" in config, dict(files)
    tensors = [_outgoing(checkpoint, name, dtype) for name in _names(checkpoint, config)]
    if any(tensor.key.endswith(".mlp.experts.up_proj") for tensor in tensors):  # only our experts have one
        runs = [functools.partial(_runs, checkpoint, model_key(tensor.key), tensor.dtype) for tensor in tensors]
        tensors = [part for pair in zip(tensors, runs) for part in as_theirs(*pair, config["hidden_size"])]
    if is_adapter:
        tensors = [t._replace(key=_ADAPTER_TENSOR.sub(_without_adapter_name, t.key)) for t in tensors]
        groups = {_ADAPTER_WEIGHTS: tensors}
        texts[_ADAPTER_CONFIG] = _json(config)
    else:
        groups = _grouped(tensors, max_file_bytes)
        stored = next((tensor.dtype for tensor in tensors if tensor.dtype in FLOAT_DTYPES), "float32")
        texts[CONFIG] = _json({**config, "dtype": stored, "torch_dtype": stored})
    if len(groups) > 1:
        places = {tensor.key: name for name, group in groups.items() for tensor in group}
        texts[INDEX] = _json({"metadata": {"total_size": sum(t.nbytes for t in tensors)}, "weight_map": places})
    for name, group in groups.items():
        write_file(folder / name, group, {"format": "pt"}, checksums=False)
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with disk.new_file(folder / name) as descriptor:
            disk.write_at(descriptor, text, 0)


def _names(checkpoint: Checkpoint, config: Json) -> list[str]:
    """A tied weight comes once, as transformers ties it again."""
    names = [name for name in checkpoint.shapes if name not in checkpoint.manifest.aliases]
    if "peft_type" in config:
        return list(filter(_ADAPTER_TENSOR.search, names))
    _check_whole(names, config)
    if config.get("tie_word_embeddings") and "model.embed_tokens.weight" in names:
        return [name for name in names if name != "lm_head.weight"]
    return names


def _check_whole(names: list[str], config: Json) -> None:
    """transformers would fill what a part of a pipeline lacks with random weights."""
    layers = {".".join(name.split(".")[:3]) for name in names if name.startswith("model.layers.")}
    wanted = [f"model.layers.{index}" for index in range(config.get("num_hidden_layers", 0))]
    if layers and (missing := [name for name in wanted if name not in layers]):
        raise ValueError(f"The model lacks {listed(missing, most=4)}. Every rank must pass all its pipeline parts.")


def _without_adapter_name(match: re.Match[str]) -> str:
    return f".{match[1]}" if match[1] else ""


def _outgoing(checkpoint: Checkpoint, name: str, dtype: str | None) -> Outgoing:
    key = model_key(name)
    dtype = dtype if dtype and checkpoint.dtype(key) in FLOAT_DTYPES else checkpoint.dtype(key)
    return Outgoing(name, dtype, checkpoint.shape(key), functools.partial(_runs, checkpoint, key, dtype))


def _runs(checkpoint: Checkpoint, key: str, dtype: str, box: Box | None = None) -> Iterator[Array]:
    whole = box or Box.whole(checkpoint.shape(key))
    checkpoint.verify_box(key, whole)
    for band in bands(whole, _BAND):
        values = np.empty(band.shape, DTYPES[dtype])
        try:
            with np.errstate(over="raise"):
                checkpoint.read(key, band, values, part_of=whole)
        except FloatingPointError:
            raise ValueError(f"'{key}' has values too large for {dtype}. Export it as bfloat16 or wider.") from None
        yield values


def _grouped(tensors: list[Outgoing], most: int) -> dict[str, list[Outgoing]]:
    groups: list[list[Outgoing]] = [[]]
    size = 0
    for tensor in tensors:
        if groups[-1] and size + tensor.nbytes > most:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.nbytes
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {f"model-{number:05d}-of-{len(groups):05d}.safetensors": group for number, group in enumerate(groups, 1)}


def _json(content: Json) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
