"""A model that a run has saved, or one from Hugging Face, opened in one process to export it or to sample from it."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np

from hyper_parallel.checkpoint import (
    Checkpoint,
    CheckpointError,
    DamagedCheckpointError,
    list_checkpoints,
    load_checkpoint,
)
from hyper_parallel.checkpoint.manifest import has_own_manifest, model_key
from hyper_parallel.data.chat import ChatTemplate
from hyper_parallel.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_of
from hyper_parallel.errors import UsageError, as_usage_error, listed
from hyper_parallel.fsdp import init_empty_weights, materialize
from hyper_parallel.models import load_pretrained
from hyper_parallel.models.config import LlamaConfig, LoraConfig, ModelConfig
from hyper_parallel.models.huggingface.adapter import Adapter
from hyper_parallel.models.huggingface.building import new_transformers_model
from hyper_parallel.models.huggingface.config import format_of, is_ours
from hyper_parallel.models.huggingface.expert_files import Readable
from hyper_parallel.models.huggingface.export import Export, base_weights, export_checkpoint, merged
from hyper_parallel.models.huggingface.hub_layout import HubLayout, name_in_base
from hyper_parallel.models.huggingface.load import stored_weights
from hyper_parallel.models.huggingface.origin import llama_config, still_there, with_other_files
from hyper_parallel.models.huggingface.rounding import share_lost
from hyper_parallel.models.huggingface.source import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    PROCESSOR_TEMPLATE,
    TEMPLATE,
    TEMPLATES,
    VOCABULARIES,
    Source,
    hf_library,
    token_ids,
)
from hyper_parallel.models.huggingface.tokenizer import settings_of
from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.models.lora.base_files import base_readers, check_base
from hyper_parallel.models.lora.layers import fits_our_layers, store_frozen_as
from hyper_parallel.models.lora.merging import Reader
from hyper_parallel.models.spec import ModelSpec, get_model_spec
from hyper_parallel.models.transformers_spec import TransformersSpec
from hyper_parallel.paths import local_path
from hyper_parallel.platform import Module, get_platform
from hyper_parallel.trainer.checkpointer import PATTERN, Progress
from hyper_parallel.trainer.checks import with_backend, with_model_shape
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.parallel_dims import choose_hardware
from hyper_parallel.trainer.parallelize import new_model
from hyper_parallel.transport.arrays import DTYPES, FLOAT_DTYPES
from hyper_parallel.transport.wire import Json


def find_checkpoint(name: str) -> Checkpoint:
    """`name` is a checkpoint, or a run's `output_dir`, of which the newest whole one is taken."""
    folder = local_path(name, "The run")
    if not folder.is_dir():
        raise UsageError(f"'{name}' is not a folder. Name a run's output_dir, or a checkpoint in it.")
    if has_own_manifest(folder):
        return Checkpoint(folder)
    for path in reversed(list_checkpoints(folder, PATTERN)):
        try:
            (checkpoint := Checkpoint(path)).verify()
            return checkpoint
        except DamagedCheckpointError as error:
            warnings.warn(f"Passing over the damaged checkpoint {path.name}. {error}", stacklevel=2)
    raise UsageError(f"'{name}' holds no whole checkpoint. Name a run's output_dir, or a checkpoint in it.")


def export_run(
    checkpoint: Checkpoint,
    output: str,
    tokenizer_name: str | None,
    dtype: str | None,
    merge: bool = False,
    base: str | None = None,
) -> None:
    """It needs no ranks, and no framework but to merge into weights that transformers converts as it loads them."""
    progress = _with_base(Progress.of(checkpoint), base)
    if merge and not progress.peft_config:
        raise UsageError(f"{checkpoint.path} is not of a LoRA run, so it has nothing to merge. Leave --merge out.")
    tokenizer, model = _tokenizer(progress, tokenizer_name), progress.config.model
    if progress.trainer_version == 1:
        progress = progress.model_copy(update={"turn_ends": _likely_turn_ends(progress, tokenizer)})
    source = still_there(model.weights_path, offline=False)
    if merge and checkpoint.manifest.base and source is None:
        raise UsageError(f"The base, {model.weights_path}, cannot be read from here. Say where it is with --base.")
    if model.weights_path and source is None:
        warnings.warn(
            f"The model that this run started from, {model.weights_path}, cannot be read from here. So the export "
            "lacks what came with it, such as its generation_config.json, and may have another model_type.",
            stacklevel=2,
        )
    config = progress.hf_config or llama_config(
        cast(LlamaConfig, _known_spec(model).configure(model)), source, tokenizer.token_ids()
    )
    # Beside an adapter, AutoTokenizer finds no config.json to tell it the family.
    files = with_other_files(tokenizer.files(config if merge else progress.peft_config or config), source)
    if progress.chat_template and progress.chat_template != tokenizer.chat_template:
        files = _with_template(files, progress.chat_template, tokenizer)
    if progress.turn_ends:
        sampling = {key: config[key] for key in token_ids(None) if config.get(key) is not None}
        sampling |= settings_of(files, GENERATION_CONFIG)
        given = [*_as_list(sampling.get("eos_token_id")), *_as_list(config.get("eos_token_id"))]
        ends = {"eos_token_id": list(dict.fromkeys([*given, *sorted(tokenizer.stops), *progress.turn_ends]))}
        config, files[GENERATION_CONFIG] = config | ends, json.dumps(sampling | ends, indent=2).encode()
        if progress.peft_config and not merge and (new := [end for end in progress.turn_ends if end not in given]):
            warnings.warn(
                f"The base model does not stop at the token that ends a turn, {new}, and PEFT goes by the base. Give "
                f"its `generate` generation_config=GenerationConfig.from_pretrained({output!r}).",
                stacklevel=2,
            )
    elif progress.turn_ends is not None:
        warnings.warn(
            "No single token ends a turn under this run's chat template, so the exported model will not stop by "
            "itself. Give `generate` the ending as stop_strings, or train with a template that prints eos_token.",
            stacklevel=2,
        )
    export = Export(config, files, None, source)
    if progress.peft_config:
        settings = progress.peft_config | {"base_model_name_or_path": _as_named_anywhere(model.weights_path)}
        export = export._replace(adapter=(settings, Adapter.of_run(checkpoint)))
        readers = _checked_base(checkpoint, export, progress, merge)
        if merge:
            (checkpoint, export), dtype = merged(checkpoint, export, readers), dtype or "float32"
        elif model.weights_path is None:
            warnings.warn(
                "No files have this adapter's base, which was drawn from the seed. Add --merge.", stacklevel=2
            )
    export_checkpoint(checkpoint, output, export, dtype)
    if dtype not in (None, "float32") and model.weights_path and not export.adapter:
        _warn_of_rounding(checkpoint, model, str(dtype), HubLayout.of(config))


def _with_base(progress: Progress, base: str | None) -> Progress:
    """Its tokenizer has moved with it."""
    if base is None:
        return progress
    with as_usage_error("--base: "):
        Source(base).config()
    has_own_tokenizer = progress.config.model.tokenizer_path is not None or progress.tokenizer is None
    tokenizer = progress.tokenizer if has_own_tokenizer else base
    config = progress.config.with_values({"model.weights_path": base})
    return progress.model_copy(update={"config": config, "tokenizer": tokenizer})


def _as_named_anywhere(name: str | None) -> str | None:
    """A folder by its whole path, since the adapter will be opened from elsewhere."""
    with contextlib.suppress(OSError, ValueError):
        return name and str(Source(name).folder or name)
    return name


def _checked_base(checkpoint: Checkpoint, export: Export, progress: Progress, needs_all: bool) -> dict[str, Reader]:
    """What reads the weights that the checkpoint leaves out, as far as they are at hand."""
    wanted = checkpoint.manifest.base
    if needs_all and wanted and export.source:
        Source(export.source.name).weights()  # the hub's may not be here yet
    files = base_weights(checkpoint, export) if wanted else None
    readers = base_readers(checkpoint, files, HubLayout.of(export.config)) if files else {}
    if progress.origins and export.source:
        progress.origins.check_base(progress.config.model, export.source.config())
    if files and len(readers) < len(wanted) and progress.hf_config and export.source:
        try:
            readers |= _as_transformers_loads(progress, export.source, wanted)
        except (UsageError, ImportError) as error:
            if needs_all:
                raise
            warnings.warn(f"Whether the base has changed is checked only in part. {error}", stacklevel=2)
    if needs_all and (missing := [name for name in wanted if name not in readers]):
        raise UsageError(f"The base lacks {listed(missing, most=2)}. Name the one that was trained on with --base.")
    check_base(checkpoint, readers)
    stored = {file.tensors[key].dtype for key, file in (files or {}).items()}
    if (
        not needs_all
        and (own := progress.config.model.lora.base_dtype) != "float32"
        and stored & set(FLOAT_DTYPES) - {own}
    ):
        warnings.warn(
            f"This adapter was trained on its base rounded to {own}, which the base's files are not. For the same "
            f"logits, load the base as {own} and then convert it, or add --merge.",
            stacklevel=2,
        )
    return readers


def _as_transformers_loads(progress: Progress, source: Source, names: Iterable[str]) -> dict[str, Reader]:
    plain = progress.config.model.model_copy(update={"lora": LoraConfig()})
    hf_library("torch", "Reading this base", "torch")
    with get_platform("torch").modules.deferred_parameters():
        found = stored_weights(new_transformers_model(plain, progress.hf_config), source) or {}
    return {name: found[own] for name in names if (own := name_in_base(name)) in found}


def _with_template(files: dict[str, bytes], template: str, tokenizer: Tokenizer) -> dict[str, bytes]:
    """It served all chats, also those with tools. Templates that are used only when they are named stay."""
    named = {
        f"{TEMPLATES}/{name}.jinja": text for name, text in tokenizer.named_templates.items() if name != "tool_use"
    }
    kept = {name: text for name, text in files.items() if name != PROCESSOR_TEMPLATE and not name.startswith(TEMPLATES)}
    return kept | {name: text.encode() for name, text in {**named, TEMPLATE: template}.items() if name.count("/") < 2}


def _likely_turn_ends(progress: Progress, tokenizer: Tokenizer) -> list[int] | None:
    """Version 1 did not record whether it had chats. A model that was tuned on text is none the worse for these."""
    with contextlib.suppress(UsageError):
        return ChatTemplate(progress.chat_template, tokenizer).turn_ends() or None
    return None


def _warn_of_rounding(checkpoint: Checkpoint, model: ModelConfig, dtype: str, layout: HubLayout | None) -> None:
    if not any(DTYPES[checkpoint.dtype(model_key(name))] in (np.float32, np.float64) for name in checkpoint.shapes):
        return
    try:
        start: Mapping[str, Readable] = Source(str(model.weights_path), offline=True).weights()
        if isinstance(spec := _known_spec(model), LlamaSpec):
            start = format_of(shape := spec.shape(model)).as_ours(start, shape)
        lost = share_lost(checkpoint, start, dtype, layout)
    except (OSError, ValueError, ImportError, CheckpointError):
        warnings.warn(
            f"How much of the training {dtype} rounds away is not known: the starting weights, {model.weights_path}, "
            "cannot be read from here. float32 keeps all of it.",
            stacklevel=2,
        )
        return
    if lost > 0.5:
        warnings.warn(
            f"Rounding to {dtype} loses {lost:.0%} of the change that training made to the weights, which is small "
            "beside their size. Export as float32 to keep it, or train longer or with a higher learning rate.",
            stacklevel=2,
        )


def _as_list(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


class TrainedModel:
    """`name` is what `find_checkpoint` takes, or the folder or hub name of a Hugging Face model or adapter."""

    def __init__(self, name: str, tokenizer_name: str | None = None, base: str | None = None) -> None:
        source = Source(name)
        folder, adapter = source.folder, source.adapter()
        self._checkpoint = find_checkpoint(name) if folder and not (adapter or (folder / CONFIG).exists()) else None
        self._adapter = name if adapter else None
        self._hf_config, self.turn_ends = None, list[int]()
        if self._checkpoint:
            progress = _with_base(Progress.of(self._checkpoint), base)
            if progress.origins:
                progress.origins.check_adapter(progress.config.model)
            self._config, self._hf_config = progress.config, progress.hf_config
            self.tokenizer, self.turn_ends = _tokenizer(progress, tokenizer_name), progress.turn_ends or []
            self.chat_template = progress.chat_template or self.tokenizer.chat_template
        else:
            if adapter:
                tokenizer_name = tokenizer_name or (name if any(map(source.file, VOCABULARIES)) else None)
                name = base or _base_of(name, adapter)
            self._config, self._hf_config = _pretrained_run(name, self._adapter), Source(name).config()
            self.tokenizer = (
                load_tokenizer(tokenizer_name, "--tokenizer") if tokenizer_name else tokenizer_of(self._config.model)
            )
            self.chat_template = self.tokenizer.chat_template

    @property
    def context(self) -> int:
        """The longest text that it has been trained on."""
        model = self._config.model
        if model.weights_path is None:
            return self._config.data.max_seq_len
        stored = self._hf_config or {}
        stored = stored.get("text_config") or stored
        return int(stored.get("n_positions") or stored.get("max_position_embeddings") or model.max_position_embeddings)

    @property
    def vocab_size(self) -> int:
        return self._config.model.vocab_size

    def load(self, backend: str, device: str) -> Module:
        is_hf = isinstance(_known_spec(self._config.model), TransformersSpec)
        choices = {"backend": backend, "device": device, "mixed_precision": {"enabled": False}}
        changes = {"train": choices, "model.lora.base_dtype": "float32"}
        config = choose_hardware(with_backend(self._config.with_values(changes)))
        with init_empty_weights():
            model = new_transformers_model(config.model, self._hf_config).eval() if is_hf else new_model(config)
        if self._checkpoint is None or self._checkpoint.manifest.base:
            with (
                as_usage_error("The run's base (if it has moved, name it with --base): ")
                if self._checkpoint
                else contextlib.nullcontext()
            ):
                load_pretrained(model, str(config.model.weights_path), device=config.train.device)
            if (narrow := self._config.model.lora.base_dtype) != "float32":  # rounded as training had it
                store_frozen_as(model, narrow)
                store_frozen_as(model, "float32")
        if self._checkpoint:
            materialize(model, device=config.train.device, init=False)
            load_checkpoint(self._checkpoint.path, model, rng=False)
        elif self._adapter and is_hf:
            return hf_library("peft", "An adapter", "lora").PeftModel.from_pretrained(model, self._adapter).eval()
        elif self._adapter:
            load_pretrained(model, self._adapter, device=config.train.device)
        return model


def _base_of(name: str, adapter: Json) -> str:
    base = str(adapter.get("base_model_name_or_path") or "")
    with as_usage_error(f"'{name}' is an adapter. Set base_model_name_or_path in its {ADAPTER_CONFIG} to its base: "):
        Source(base).config()
    return base


def _pretrained_run(name: str, adapter: str | None) -> Config:
    """One of our models wherever it can read the weights, since that runs on both frameworks."""
    config = Config().with_values({"model.weights_path": name, "data.max_seq_len": 1})
    if is_ours(Source(name).config()) and (adapter is None or fits_our_layers(Source(adapter))):
        return with_model_shape(config.with_values({"model.lora.adapter_path": adapter}) if adapter else config)
    return with_model_shape(config.with_values({"model.name": "hf"}))


def _known_spec(settings: ModelConfig) -> ModelSpec:
    with contextlib.suppress(UsageError):
        if (spec := get_model_spec(settings.name))._is_built_in:
            return spec
    raise UsageError(
        f"This run trained your own model, {settings.name}, which neither this command nor transformers knows. Build "
        "it in Python, and fill it with hyper_parallel.load_checkpoint."
    )


def _tokenizer(progress: Progress, name: str | None) -> Tokenizer:
    what = "--tokenizer" if name else "The run's tokenizer has moved, so name it with --tokenizer"
    return load_tokenizer(name or progress.tokenizer, what, as_written=progress.data_version == 1)
