"""Completes a config, and checks that its model and batch fit the ranks. It needs no ranks and no framework."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from pathlib import Path

from hyper_parallel.checkpoint.folders import has_only_unfinished_saves
from hyper_parallel.data.corpus import Corpus, load_corpus, weighted_sources
from hyper_parallel.data.tokenizer import tokenizer_of
from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.models.spec import ModelSpec, get_model_spec
from hyper_parallel.platform import NAMES
from hyper_parallel.trainer.batch_shape import micro_batch_size
from hyper_parallel.trainer.checkpointer import (
    PATTERN,
    Progress,
    check_resumable,
    newest_progress,
    with_its_router_loss,
)
from hyper_parallel.trainer.config import AcceleratorConfig, Config
from hyper_parallel.trainer.interruptions import shows_a_save
from hyper_parallel.trainer.lora import with_starting_adapter
from hyper_parallel.trainer.run_files import check_files_are_ours, has_ended_with_a_save


def checked(config: Config, world_size: int, spec: ModelSpec | None = None, *, uses_output_dir: bool = True) -> Config:
    """The config with the model's shape and the layout resolved. By default, `model.name` chooses the spec."""
    progress = newest_progress(config) if uses_output_dir else None
    config = fit_to_ranks(with_model_shape(with_backend(config, spec), spec, progress), world_size, spec)
    _check_features(config, spec or get_model_spec(config.model.name))
    if uses_output_dir:
        _check_output_dir(config.train.checkpoint.folder)
        check_files_are_ours(config.train.checkpoint.folder)
        check_resumable(config)
        _check_saves_are_there(config.train.checkpoint.folder)
    return config


def with_backend(config: Config, spec: ModelSpec | None = None) -> Config:
    """It checks the user's choice before any framework is loaded, and makes it for a model that runs on only one."""
    spec, backend = spec or get_model_spec(config.model.name), config.train.backend
    if backend not in ("auto", *spec.backends):
        raise UsageError(
            f"model.name {spec.name} runs on {' and '.join(spec.backends)} only. Choose that backend, or train a "
            "Llama, Mistral or Qwen as model.name: llama."
        )
    if len(spec.backends) == 1:
        config = config.with_values({"train.backend": spec.backends[0]})
    check_backend(config.train.backend)
    return config


def _check_features(config: Config, spec: ModelSpec) -> None:
    model, logging = config.model, config.train.logging
    if logging.eval_steps and config.data.eval_path is None and not config.data.eval_ratio:
        raise UsageError("train.logging.eval_steps has nothing to evaluate on. Set data.eval_path or data.eval_ratio.")
    if logging.tensorboard and importlib.util.find_spec("tensorboardX") is None:
        raise UsageError("train.logging.tensorboard needs tensorboardX. Install the `tensorboard` extra.")
    if config.train.checkpoint.keep_best and config.data.eval_path is None and not config.data.eval_ratio:
        raise UsageError("train.checkpoint.keep_best needs a held-out loss. Set data.eval_path or data.eval_ratio.")
    if logging.wandb and importlib.util.find_spec("wandb") is None:
        raise UsageError("train.logging.wandb needs wandb. Install the `wandb` extra.")
    spec.configure(model)


def check_backend(backend: str) -> str:
    """The name of the framework that a new process would use."""
    if backend == "auto":
        backend = os.environ.get("HYPER_PARALLEL_PLATFORM") or backend
        if backend not in (*NAMES, "auto"):
            raise UsageError(f"HYPER_PARALLEL_PLATFORM is {backend!r}. Use 'torch' or 'mindspore'.")
    wanted = NAMES if backend == "auto" else (backend,)
    if not (installed := [name for name in wanted if importlib.util.find_spec(name)]):
        raise UsageError(
            f"Training needs {' or '.join(wanted)}, which is not installed. Install the `{wanted[0]}` extra."
        )
    return installed[0]


def _check_output_dir(folder: Path) -> None:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UsageError(
            f"train.checkpoint.output_dir '{folder}' cannot be written: '{nearest}' is not a writable folder."
        )


def _check_saves_are_there(folder: Path) -> None:
    if (has_ended_with_a_save(folder) or shows_a_save(folder)) and has_only_unfinished_saves(folder, PATTERN):
        raise UsageError(
            f"The run in '{folder}' had saved, but its checkpoints are gone. Nothing was changed. If a copy is still "
            "under way, try again later. To start anew, move the whole folder away or choose another "
            "train.checkpoint.output_dir."
        )


def with_model_shape(config: Config, spec: ModelSpec | None = None, progress: Progress | None = None) -> Config:
    """The weights decide the shape. Without any, the tokenizer decides `vocab_size`, unless that is given."""
    model = (config := with_starting_adapter(config)).model
    shape = (spec or get_model_spec(model.name)).completed(model, config.data.max_seq_len)
    is_sized = "vocab_size" in (*model.model_fields_set, *shape) or (shape and model.weights_path)
    if (model.tokenizer_path or model.weights_path) and not is_sized:
        tokenizer = tokenizer_of(model, as_written=progress is not None and progress.data_version == 1)
        shape = {**shape, "vocab_size": tokenizer.size}
    return with_its_router_loss(config.with_values({"model": shape}), config, progress) if shape else config


def fit_to_ranks(config: Config, world_size: int, spec: ModelSpec | None = None) -> Config:
    """The config with `dp_shard` and `micro_batch_size` as numbers, after checking that the layout is possible."""
    model, sizes = config.model, config.train.accelerator
    dp_shard = _dp_shard(sizes, world_size)
    _check_axes(spec := spec or get_model_spec(model.name), sizes)
    if dp_shard % sizes.ep:
        raise UsageError(f"ep {sizes.ep} borrows its ranks from dp_shard {dp_shard}, so it must divide that.")
    _check_stages(model, sizes)
    with as_usage_error(""):
        spec.check_layout(model, sizes.tp, sizes.cp if sizes.cp_mode == "ulysses" else 1, sizes.ep)
    _check_sequence(config.data.max_seq_len, sizes)
    micro = micro_batch_size(config.train, dp_shard * sizes.dp_replicate, spec)
    return config.with_values({"train.accelerator.dp_shard": dp_shard, "train.micro_batch_size": micro})


def _dp_shard(sizes: AcceleratorConfig, world_size: int) -> int:
    others = sizes.dp_replicate * sizes.tp * sizes.cp * sizes.pp
    dp_shard = max(1, world_size // others) if sizes.dp_shard == -1 else sizes.dp_shard
    if dp_shard * others != world_size:
        named = " x ".join(f"{name} {getattr(sizes, name)}" for name in ("dp_shard", "dp_replicate", "tp", "cp", "pp"))
        needed = f"a multiple of {others}" if sizes.dp_shard == -1 else dp_shard * others
        raise UsageError(
            f"The mesh ({named}) needs {needed} ranks, but the run has {world_size}. Change train.accelerator, or "
            f"use --nproc {dp_shard * others}."
        )
    return dp_shard


def _check_axes(spec: ModelSpec, sizes: AcceleratorConfig) -> None:
    for axis in ("tp", "cp", "pp", "ep"):
        if (size := getattr(sizes, axis)) > 1 and axis not in spec.axes:
            if axis == "ep" and isinstance(spec, LlamaSpec):
                raise UsageError(
                    f"ep {size} spreads experts, and a {spec.name} model has none. Set ep to 1, or name: moe."
                )
            raise UsageError(
                f"model.name {spec.name} is split by {', '.join(('dp_shard', *spec.axes))} and dp_replicate only, not "
                f"by {axis}. Its ModelSpec's `axes` says so. For a Llama, Mistral or Qwen, model.name: llama reads the "
                "same weights_path and takes any layout."
            )


def _check_stages(model: ModelConfig, sizes: AcceleratorConfig) -> None:
    each = sizes.stages_per_rank
    if each > 1 and sizes.pp_schedule == "1f1b":
        raise UsageError(f"pp_schedule 1f1b runs one stage a rank, not pp_stages_per_rank {each}. Use interleaved.")
    if each != 2 and sizes.pp > 1 and sizes.pp_schedule == "zbv_zero_bubble":
        raise UsageError(f"pp_schedule zbv_zero_bubble runs two stages a rank, not pp_stages_per_rank {each}.")
    if model.num_hidden_layers < sizes.pp * each:
        how = f" with {each} stages a rank ({sizes.pp_schedule})" if each > 1 else ""
        raise UsageError(
            f"pp {sizes.pp}{how} makes {sizes.pp * each} stages, but model.num_hidden_layers is "
            f"{model.num_hidden_layers}. Every stage needs a layer: use fewer stages."
        )


def _check_sequence(length: int, sizes: AcceleratorConfig) -> None:
    by_tp = sizes.tp if sizes.sequence_parallel else 1
    if length < sizes.cp * by_tp:
        among = f"cp {sizes.cp}" + (f" x tp {by_tp} (sequence_parallel)" if by_tp > 1 else "")
        raise UsageError(
            f"data.max_seq_len {length} is too short to cut among {among}. Use {sizes.cp * by_tp} or more."
        )


def corpus_of(config: Config, progress: Progress | None = None, *, may_pack: bool = True) -> Corpus:
    """`progress` is that of the checkpoint that the run goes on from."""
    data = config.data
    may_be_as_before = data.packing in ("auto", "concatenate") and not weighted_sources(data)
    if progress and progress.data_version == 1 and may_be_as_before:
        # With other tokens, or files that the run cannot have begun with, there are no old samples to keep to.
        with contextlib.suppress(UsageError):
            corpus = load_corpus(data, config.model, began_with=progress.config.data)
            if corpus.fingerprint == progress.data_fingerprint:
                return corpus
    return load_corpus(data, config.model, may_pack=may_pack)


def fetch_inputs(config: Config, progress: Progress | None) -> Corpus:
    """Afterwards, all that the run reads is checked and at hand."""
    corpus = corpus_of(config, progress)
    if progress is None and config.model.weights_path is not None:
        with as_usage_error("model.weights_path: "):
            Source(config.model.weights_path).weights()
    return corpus
