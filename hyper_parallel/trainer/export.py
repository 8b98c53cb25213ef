"""A model that a run has saved, or one from Hugging Face, opened in one process to export it or to sample from it."""

from __future__ import annotations

import contextlib
import os
import warnings
from pathlib import Path
from typing import cast

from hyper_parallel.checkpoint import Checkpoint, DamagedCheckpointError, list_checkpoints, load_checkpoint
from hyper_parallel.checkpoint.manifest import has_own_manifest
from hyper_parallel.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_of
from hyper_parallel.errors import UsageError
from hyper_parallel.fsdp import init_empty_weights, materialize
from hyper_parallel.models import load_pretrained
from hyper_parallel.models.config import LlamaConfig, ModelConfig
from hyper_parallel.models.huggingface.config import from_hf_config, to_hf_config
from hyper_parallel.models.huggingface.export import export_checkpoint
from hyper_parallel.models.huggingface.source import CONFIG, Source
from hyper_parallel.models.llama_spec import LlamaSpec, MoESpec
from hyper_parallel.models.spec import ModelSpec, get_model_spec
from hyper_parallel.models.transformers_spec import TransformersSpec, new_transformers_model
from hyper_parallel.platform import Module
from hyper_parallel.trainer.checkpointer import PATTERN, Progress
from hyper_parallel.trainer.checks import with_backend, with_model_shape
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.parallel_dims import choose_hardware
from hyper_parallel.trainer.parallelize import new_model


def find_checkpoint(name: str) -> Checkpoint:
    """`name` is a checkpoint, or a run's `output_dir`, of which the newest whole one is taken."""
    folder = Path(os.path.expanduser(name))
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


def export_run(checkpoint: Checkpoint, output: str, tokenizer_name: str | None, dtype: str | None) -> None:
    """It needs no ranks and no framework."""
    progress = Progress.of(checkpoint)
    tokenizer, model = _tokenizer(progress, tokenizer_name), progress.config.model
    config = (
        progress.peft_config
        or progress.hf_config
        or {**to_hf_config(cast(LlamaConfig, _known_spec(model).configure(model))), **tokenizer.token_ids()}
    )
    files = tokenizer.files()
    if progress.chat_template:
        files["chat_template.jinja"] = progress.chat_template.encode()
    export_checkpoint(checkpoint, output, config, files, dtype)


class TrainedModel:
    """`name` is what `find_checkpoint` takes, or a Hugging Face folder or hub name."""

    def __init__(self, name: str, tokenizer_name: str | None = None) -> None:
        folder = Source(name).folder
        self._checkpoint = find_checkpoint(name) if folder and not (folder / CONFIG).exists() else None
        self._hf_config = None
        if self._checkpoint:
            progress = Progress.of(self._checkpoint)
            self._config, self._hf_config = progress.config, progress.hf_config
            self.tokenizer = _tokenizer(progress, tokenizer_name)
            self.chat_template = progress.chat_template or self.tokenizer.chat_template
        else:
            self._config, self._hf_config = _pretrained_run(name), Source(name).config()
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
        return int(stored.get("n_positions") or stored.get("max_position_embeddings") or model.max_position_embeddings)

    @property
    def vocab_size(self) -> int:
        return self._config.model.vocab_size

    def load(self, backend: str, device: str) -> Module:
        is_hf = isinstance(_known_spec(self._config.model), TransformersSpec)
        choices = {"backend": backend, "device": device, "mixed_precision": {"enabled": False}}
        config = choose_hardware(with_backend(self._config.with_values({"train": choices})))
        with init_empty_weights():
            model = new_transformers_model(config.model, self._hf_config).eval() if is_hf else new_model(config)
        if self._checkpoint:
            load_checkpoint(
                self._checkpoint.path, materialize(model, device=config.train.device, init=False), rng=False
            )
        else:
            load_pretrained(model, str(config.model.weights_path), device=config.train.device)
        return model


def _pretrained_run(name: str) -> Config:
    """Our Llama wherever it can read the weights, since that runs on both frameworks."""
    content, config = Source(name).config(), Config().with_values({"model.weights_path": name, "data.max_seq_len": 1})
    try:
        from_hf_config(content, name)
    except ValueError:
        config = config.with_values({"model.name": "hf"})
    return with_model_shape(config)


def _known_spec(settings: ModelConfig) -> ModelSpec:
    with contextlib.suppress(UsageError):
        if type(spec := get_model_spec(settings.name)) in (LlamaSpec, MoESpec, TransformersSpec):
            return spec
    raise UsageError(
        f"This run trained your own model, {settings.name}, which neither this command nor transformers knows. Build "
        "it in Python, and fill it with hyper_parallel.load_checkpoint."
    )


def _tokenizer(progress: Progress, name: str | None) -> Tokenizer:
    what = "--tokenizer" if name else "The run's tokenizer has moved, so name it with --tokenizer"
    return load_tokenizer(name or progress.tokenizer, what)
