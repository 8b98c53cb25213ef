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
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.checkpoint import Checkpoint, disk, save_checkpoint
from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.checkpoint.holdings import Models, holdings, parts_of
from hyper_parallel.checkpoint.reader import PathLike, as_folder
from hyper_parallel.checkpoint.tensor_file import Outgoing, write_file
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.errors import listed
from hyper_parallel.fsdp.module import FSDPModule
from hyper_parallel.models.huggingface.adapter import Adapter, adapter_config
from hyper_parallel.models.huggingface.config import format_for, format_of, from_hf_config, model_class_of
from hyper_parallel.models.huggingface.conversion import Conversion
from hyper_parallel.models.huggingface.expert_files import Readable, as_theirs
from hyper_parallel.models.huggingface.hub_layout import (
    LAYOUT,
    PRIVATE,
    HubLayout,
    as_stored,
    dtype_of,
    name_in_base,
    reader_of,
)
from hyper_parallel.models.huggingface.origin import (
    as_json,
    llama_config,
    origin_of,
    still_there,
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
from hyper_parallel.models.huggingface.views import View
from hyper_parallel.models.llama import Llama
from hyper_parallel.models.lora.files import places_among, with_targets
from hyper_parallel.models.lora.merging import Merged, Reader
from hyper_parallel.models.lora.settings import settings_of
from hyper_parallel.platform import Module, memory
from hyper_parallel.platform.api import DTypeLike
from hyper_parallel.transport.arrays import DTYPES, FLOAT_DTYPES, Array
from hyper_parallel.transport.wire import Json

MAX_FILE_BYTES = 5_000_000_000
_BAND = 1 << 21
_BUFFERS = f"{PRIVATE}buffers"  # a checkpoint does not tell them apart
_BLOCK = re.compile(r".*?\.\d+(?=\.)")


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
    merge: bool = False,
) -> None:
    """Write a model, sharded or not, to a new or empty folder that transformers opens. Every rank must call it.

    Args:
        model: A Llama of ours or this rank's parts of one, or a transformers model. Of a LoRA model, the adapter
            and all else that differs from its base, for PEFT.
        tokenizer: A folder or hub name to copy one from (default: where the weights were loaded from).
        dtype: Of the weights in the files (default: as they are). Buffers keep theirs.
        merge: Of a LoRA model, write the whole model with the adapters added to its weights, by default in float32.
    """
    everyone = ObjectCollectives("exporting a model")

    def prepare() -> tuple[Path, Export | None, str | None]:
        first, name = parts_of(model)[0][1], _checked_dtype(None if dtype is None else memory.dtype_name(dtype))
        export = _export_of(first, tokenizer) if everyone.rank == 0 else None
        if merge and export and (not export.adapter or export.adapter[1].merged):
            fix = "Call unmerge_adapter() first." if export.adapter else "Leave merge out."
            raise ValueError(f"This {type(first).__name__} has no adapter that is yet to be merged. {fix}")
        return as_folder(path), export, name or ("float32" if merge else None)

    folder, export, dtype_name = everyone.together(prepare)
    with contextlib.ExitStack() as stack:
        # Going through a checkpoint serves every layout, and no rank ever holds a whole tensor.
        staging = Path(everyone.on_first(lambda: str(stack.enter_context(_staging(folder)))))
        save_checkpoint(staging / "checkpoint", model)

        def convert() -> None:
            with stack:  # published or cleared away before any other rank goes on
                assert export is not None
                saved = Checkpoint(staging / "checkpoint")
                _write(
                    *merged(saved, export) if merge else (saved, export), staging / "files", dtype_name, max_file_bytes
                )

        everyone.on_first(convert)


def export_checkpoint(checkpoint: Checkpoint, path: PathLike, export: Export, dtype: str | None = None) -> None:
    """It needs no ranks and no framework."""
    with _staging(as_folder(path)) as staging:
        _write(checkpoint, export, staging / "files", _checked_dtype(dtype), MAX_FILE_BYTES)


def merged(checkpoint: Checkpoint, export: Export, base: Mapping[str, Reader] = {}) -> tuple[Checkpoint, Export]:
    """What to write for the model without its adapters. `base` reads the weights that the checkpoint leaves out."""
    assert export.adapter
    config = export.config | {_BUFFERS: list(map(name_in_base, export.config.get(_BUFFERS, ())))}
    return Merged(checkpoint, base, export.adapter[0]), export._replace(config=config, adapter=None)


def base_weights(checkpoint: Checkpoint, export: Export) -> Mapping[str, Readable] | None:
    """Those in the files of an adapter's base, if they are at hand. For a model of ours, under our names."""
    files = weights_of(export.source)
    if files is None or not (places_among(checkpoint.shapes) and export.config):
        return files
    shape = from_hf_config(export.config, "the model")
    return format_of(shape).as_ours(files, shape)


def _export_of(model: Any, tokenizer: PathLike | None) -> Export:
    adapter, named = (
        dict(settings_of(model) or adapter_config(model) or {}),
        None if tokenizer is None else Source(tokenizer),
    )
    source = origin_of(model) or (still_there(adapter.get("base_model_name_or_path")) if adapter else None)
    if isinstance(model, Llama) and _has_usual_layers(model):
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


def _has_usual_layers(model: Llama) -> bool:
    builders = ("build_layer", "build_attention")
    usual = model_class_of(model.config)
    return all(getattr(type(model), name, None) is getattr(usual, name, None) for name in builders)


def transformers_config(model: Any) -> Json:
    """Of a PEFT model, that of its base. It has private keys that say how to write the weights."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    classes = [cls for cls in type(base).__mro__ if not issubclass(cls, FSDPModule)]
    name = next((cls for cls in classes if cls.__module__.startswith("transformers")), classes[0]).__name__
    config = {**json.loads(base.config.to_json_string()), "architectures": [name]}
    config |= {TIE: True} if getattr(base.config, TIE, False) else {}  # it leaves out its defaults
    if conversion := Conversion.of(model):
        config[LAYOUT] = conversion.hub_layout(weights_of(origin_of(model))).encoded()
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


def _write(checkpoint: Checkpoint, export: Export, folder: Path, dtype: str | None, max_file_bytes: int) -> None:
    config = {key: value for key, value in export.config.items() if key not in (_BUFFERS, LAYOUT)}
    layout, texts = HubLayout.of(export.config), dict(export.files)
    buffers = {*export.config.get(_BUFFERS, ()), *(layout.buffers if layout else ())}
    endings = kind.buffers if (kind := format_for(config.get("model_type"))) else ()
    buffers |= {name for name in checkpoint.shapes if name.endswith(endings)}

    def is_weight(view: View) -> bool:
        return next(view.leaves()).how not in buffers and dtype_of(checkpoint, view) in FLOAT_DTYPES

    def outgoing(views: Mapping[str, View]) -> list[Outgoing]:
        return [_outgoing(checkpoint, key, view, dtype if is_weight(view) else None) for key, view in views.items()]

    if export.adapter:
        settings, adapter = export.adapter
        views = adapter.contents(checkpoint, settings, base_weights(checkpoint, export), layout)
        check_adapter_ties(checkpoint, config, [leaf.how for view in views.values() for leaf in view.leaves()])
        groups = {ADAPTER_WEIGHTS: outgoing(views)}
        if places_among(names := [*checkpoint.shapes, *checkpoint.manifest.base]):
            _check_whole(names, config, None)
            settings = with_targets(settings, names)
        texts[ADAPTER_CONFIG] = as_json(settings)
    else:
        _check_whole(list(checkpoint.shapes), config, layout)
        names, config = with_ties(checkpoint, config, layout.ties if layout else None)
        tensors = outgoing(views := as_stored(checkpoint, names, layout))
        texts[CONFIG] = as_json(_with_dtype(config, next((t.dtype for t in tensors if is_weight(views[t.key])), None)))
        groups = _grouped(_with_their_experts(checkpoint, tensors, views, config), max_file_bytes)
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


def _with_dtype(config: Json, dtype: str | None) -> Json:
    """transformers builds each part of a model in the dtype of its own config."""
    parts = {key: value | {"dtype": dtype} for key, value in config.items() if _has_dtype(value)}
    return config | parts | dict.fromkeys(("dtype", "torch_dtype"), dtype or "float32")


def _has_dtype(value: object) -> bool:
    return isinstance(value, dict) and "model_type" in value and "dtype" in value


def _with_their_experts(
    checkpoint: Checkpoint, tensors: list[Outgoing], views: Mapping[str, View], config: Json
) -> list[Outgoing]:
    kind = format_for(config.get("model_type"))
    if kind is None or not any(t.key.endswith(".mlp.experts.up_proj") for t in tensors):
        return tensors  # transformers' own models have no such name
    runs = [functools.partial(_runs, checkpoint, views[t.key], t.dtype) for t in tensors]
    theirs = [
        part for pair in zip(tensors, runs) for part in as_theirs(*pair, kind.expert_names, config["hidden_size"])
    ]
    empty = kind.empty_tensors(from_hf_config(config, "the model"))
    return theirs + [Outgoing(key, tensors[0].dtype, shape, list) for key, shape in empty.items()]


def _check_whole(names: list[str], config: Json, layout: HubLayout | None) -> None:
    """transformers would fill what a part of a pipeline lacks with random weights."""
    layers = set(_blocks(names))
    if layout:
        wanted = _blocks([leaf.how for view in layout.views.values() for leaf in view.leaves()])
    else:
        count = config.get("num_hidden_layers", 0) if any(name.startswith("model.layers.") for name in layers) else 0
        wanted = [f"model.layers.{index}" for index in range(count)]
    if layers and (missing := [name for name in wanted if name not in layers]):
        raise ValueError(f"The model lacks {listed(missing, most=4)}. Every rank must pass all its pipeline parts.")


def _blocks(names: list[str]) -> list[str]:
    return list(dict.fromkeys(match[0] for name in names if (match := _BLOCK.match(name))))


def _outgoing(checkpoint: Checkpoint, key: str, view: View, dtype: str | None) -> Outgoing:
    dtype = dtype or dtype_of(checkpoint, view)
    return Outgoing(key, dtype, view.shape, functools.partial(_runs, checkpoint, view, dtype))


def _runs(checkpoint: Checkpoint, view: View, dtype: str, box: Box | None = None) -> Iterator[Array]:
    for band in bands(box or Box.whole(view.shape), _BAND):
        values = np.empty(band.shape, DTYPES[dtype])
        try:
            with np.errstate(over="raise"):
                view.read(reader_of(checkpoint, checked=True), band, values)
        except FloatingPointError:
            name = next(view.leaves()).how
            raise ValueError(f"'{name}' has values too large for {dtype}. Export it as bfloat16 or wider.") from None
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
