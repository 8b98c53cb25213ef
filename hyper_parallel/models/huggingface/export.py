"""Writes a folder that transformers opens. Tensors stream through, a few megabytes at a time."""

from __future__ import annotations

import contextlib
import functools
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.checkpoint import Checkpoint, disk, save_checkpoint
from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.checkpoint.holdings import Models, holdings, parts_of
from hyper_parallel.checkpoint.manifest import model_key
from hyper_parallel.checkpoint.reader import PathLike, as_folder
from hyper_parallel.checkpoint.tensor_file import Outgoing, write_file
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.errors import listed
from hyper_parallel.fsdp.module import FSDPModule
from hyper_parallel.models.huggingface.adapter import Adapter, adapter_config
from hyper_parallel.models.huggingface.mixtral import as_theirs
from hyper_parallel.models.huggingface.origin import (
    as_json,
    llama_config,
    origin_of,
    weights_of,
    with_other_files,
    with_sampling,
)
from hyper_parallel.models.huggingface.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    WEIGHTS,
    Source,
    token_ids,
    tokenizer_files,
)
from hyper_parallel.models.huggingface.ties import TIE, check_adapter_ties, with_ties
from hyper_parallel.models.huggingface.tokenizer import carried_over
from hyper_parallel.models.llama import Llama
from hyper_parallel.models.moe import MoE
from hyper_parallel.platform import Module, memory
from hyper_parallel.platform.api import DTypeLike
from hyper_parallel.transport.arrays import DTYPES, FLOAT_DTYPES, Array
from hyper_parallel.transport.wire import Json

MAX_FILE_BYTES = 5_000_000_000
_BAND = 1 << 21
_BUFFERS = "_hyper_parallel_buffers"  # in a config until it is written, since a checkpoint does not tell them apart


class Export(NamedTuple):
    """All but the tensors."""

    config: Json  # of the model, or of an adapter's base
    files: Mapping[str, bytes]
    adapter: tuple[Json, Adapter] | None = None
    source: Source | None = None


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
        model: A Llama of ours or this rank's parts of one, or a transformers model. Of a PEFT model, the adapter
            and all else that differs from its base.
        tokenizer: A folder or hub name to copy one from (default: where the weights were loaded from).
        dtype: Of the weights in the files (default: as they are). Buffers keep theirs.
    """
    everyone = ObjectCollectives("exporting a model")

    def prepare() -> tuple[Path, Export | None, str | None]:
        first, name = parts_of(model)[0][1], _checked_dtype(None if dtype is None else memory.dtype_name(dtype))
        return as_folder(path), _export_of(first, tokenizer) if everyone.rank == 0 else None, name

    folder, export, dtype_name = everyone.together(prepare)
    with contextlib.ExitStack() as stack:
        # Going through a checkpoint serves every layout, and no rank ever holds a whole tensor.
        staging = Path(everyone.on_first(lambda: str(stack.enter_context(_staging(folder)))))
        save_checkpoint(staging / "checkpoint", model)

        def convert() -> None:
            with stack:  # published or cleared away before any other rank goes on
                assert export is not None
                _write(Checkpoint(staging / "checkpoint"), staging / "files", export, dtype_name, max_file_bytes)

        everyone.on_first(convert)


def export_checkpoint(checkpoint: Checkpoint, path: PathLike, export: Export, dtype: str | None = None) -> None:
    """It needs no ranks and no framework."""
    with _staging(as_folder(path)) as staging:
        _write(checkpoint, staging / "files", export, _checked_dtype(dtype), MAX_FILE_BYTES)


def _export_of(model: Any, tokenizer: PathLike | None) -> Export:
    source, named = origin_of(model), None if tokenizer is None else Source(tokenizer)
    adapter = adapter_config(model)
    if isinstance(model, Llama) and type(model).build_layer in (Llama.build_layer, MoE.build_layer):
        config = llama_config(model.config, source, token_ids(named))
    elif hasattr(getattr(model, "config", None), "to_json_string"):
        config = transformers_config(model)
    elif adapter:
        config = {}
    else:
        raise TypeError(f"transformers has no model like {type(model).__name__}. Use save_checkpoint for it.")
    files = tokenizer_files(keeper) if (keeper := named or source) else {}
    if named and not files:
        raise FileNotFoundError(f"{tokenizer} has no tokenizer.")
    files = carried_over(keeper, files, adapter or config) if keeper and files else {}
    files = with_sampling(with_other_files(files, source), model)
    if adapter and source and not adapter.get("base_model_name_or_path"):
        adapter["base_model_name_or_path"] = source.name
    return Export(config, files, (adapter, Adapter.of_model(model)) if adapter else None, source)


def transformers_config(model: Any) -> Json:
    """Of a PEFT model, that of its base."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    classes = [cls for cls in type(base).__mro__ if not issubclass(cls, FSDPModule)]
    name = next((cls for cls in classes if cls.__module__.startswith("transformers")), classes[0]).__name__
    config = {**json.loads(base.config.to_json_string()), "architectures": [name]}
    config |= {TIE: True} if getattr(base.config, TIE, False) else {}  # it leaves out its defaults
    return config | ({_BUFFERS: buffers} if (buffers := _buffer_names(model)) else {})


def _buffer_names(model: Module) -> list[str]:
    return [name for held in holdings(model) if not held.is_parameter for name in held.names]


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
    for file in sorted((staging / "files").iterdir(), key=lambda f: f.name in (CONFIG, ADAPTER_CONFIG)):
        file.rename(staging.parent / file.name)
    disk.sync_folder(staging.parent)


def _write(checkpoint: Checkpoint, folder: Path, export: Export, dtype: str | None, max_file_bytes: int) -> None:
    config, texts = dict(export.config), dict(export.files)
    buffers = set(config.pop(_BUFFERS, ()))

    def outgoing(keys: Mapping[str, str]) -> list[Outgoing]:
        return [_outgoing(checkpoint, key, name, None if name in buffers else dtype) for key, name in keys.items()]

    if export.adapter:
        keys = export.adapter[1].contents(checkpoint, weights_of(export.source))
        check_adapter_ties(checkpoint, config, keys.values())
        groups, texts[ADAPTER_CONFIG] = {ADAPTER_WEIGHTS: outgoing(keys)}, as_json(export.adapter[0])
    else:
        names, config = with_ties(checkpoint, config)
        _check_whole(names, config)
        tensors = outgoing({name: name for name in names})
        weights = (tensor.dtype for tensor in tensors if tensor.dtype in FLOAT_DTYPES and tensor.key not in buffers)
        texts[CONFIG] = as_json(config | dict.fromkeys(("dtype", "torch_dtype"), next(weights, "float32")))
        groups = _grouped(_with_their_experts(checkpoint, tensors, config), max_file_bytes)
    if len(groups) > 1:
        places = {tensor.key: name for name, group in groups.items() for tensor in group}
        size = sum(tensor.nbytes for group in groups.values() for tensor in group)
        texts[INDEX] = as_json({"metadata": {"total_size": size}, "weight_map": places})
    folder.mkdir()
    for name, group in groups.items():
        write_file(folder / name, group, {"format": "pt"}, checksums=False)
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with disk.new_file(folder / name) as descriptor:
            disk.write_at(descriptor, text, 0)


def _with_their_experts(checkpoint: Checkpoint, tensors: list[Outgoing], config: Json) -> list[Outgoing]:
    if config.get("model_type") != "mixtral" or not any(t.key.endswith(".mlp.experts.up_proj") for t in tensors):
        return tensors  # transformers' own Mixtral has no such name
    runs = [functools.partial(_runs, checkpoint, model_key(checkpoint.stored_name(t.key)), t.dtype) for t in tensors]
    return [part for pair in zip(tensors, runs) for part in as_theirs(*pair, config["hidden_size"])]


def _check_whole(names: list[str], config: Json) -> None:
    """transformers would fill what a part of a pipeline lacks with random weights."""
    layers = {".".join(name.split(".")[:3]) for name in names if name.startswith("model.layers.")}
    wanted = [f"model.layers.{index}" for index in range(config.get("num_hidden_layers", 0))]
    if layers and (missing := [name for name in wanted if name not in layers]):
        raise ValueError(f"The model lacks {listed(missing, most=4)}. Every rank must pass all its pipeline parts.")


def _outgoing(checkpoint: Checkpoint, exported: str, name: str, dtype: str | None) -> Outgoing:
    key = model_key(checkpoint.stored_name(name))
    dtype = dtype if dtype and checkpoint.dtype(key) in FLOAT_DTYPES else checkpoint.dtype(key)
    return Outgoing(exported, dtype, checkpoint.shape(key), functools.partial(_runs, checkpoint, key, dtype))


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
