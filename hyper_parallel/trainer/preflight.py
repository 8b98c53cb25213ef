"""Everything that can be checked without a framework, and so before any rank starts."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

from hyper_parallel.errors import UsageError
from hyper_parallel.platform import NAMES
from hyper_parallel.trainer.config import Config

_MOE_KEYS = {"num_experts", "num_experts_per_tok", "router_aux_loss_coef"}


def fit_to_ranks(config: Config, world_size: int) -> Config:
    """The config with `dp_shard` and `micro_batch_size` as numbers, after checking that mesh and batch fit."""
    train, sizes = config.train, config.train.accelerator
    others = sizes.dp_replicate * sizes.tp * sizes.cp * sizes.pp
    dp_shard = max(1, world_size // others) if sizes.dp_shard == -1 else sizes.dp_shard
    if dp_shard * others != world_size:
        named = " x ".join(f"{name} {getattr(sizes, name)}" for name in ("dp_shard", "dp_replicate", "tp", "cp", "pp"))
        needed = f"a multiple of {others}" if sizes.dp_shard == -1 else dp_shard * others
        raise UsageError(
            f"The mesh ({named}) needs {needed} ranks, but the run has {world_size}. Change train.accelerator, or "
            f"use --nproc {dp_shard * others}."
        )
    if dp_shard % sizes.ep:
        raise UsageError(f"ep {sizes.ep} borrows its ranks from dp_shard {dp_shard}, so it must divide that.")
    data_ranks, micro = dp_shard * sizes.dp_replicate, train.micro_batch_size
    if train.global_batch_size % (unit := data_ranks * (micro or 1)):
        raise UsageError(
            f"train.global_batch_size {train.global_batch_size} does not divide among {data_ranks} data-parallel "
            f"ranks{f' with micro_batch_size {micro}' if micro else ''}. Use a multiple of {unit}, such as "
            f"{-(-train.global_batch_size // unit) * unit}."
        )
    micro = micro or train.global_batch_size // data_ranks
    return config.with_values({"train.accelerator.dp_shard": dp_shard, "train.micro_batch_size": micro})


def check_runnable(config: Config) -> None:
    _check_features(config)
    _check_backend(config.train.backend)
    _check_output_dir(Path(config.train.checkpoint.output_dir).expanduser())


def _check_features(config: Config) -> None:
    model = config.model
    for name in ("tp", "cp", "pp", "ep"):
        if getattr(config.train.accelerator, name) > 1:
            raise UsageError(f"The trainer cannot use train.accelerator.{name} above 1. Use dp_shard or dp_replicate.")
    if model.name != "llama":
        raise UsageError(f"The trainer cannot build model.name {model.name!r}. Use 'llama'.")
    for name in ("weights_path", "tokenizer_path"):
        if getattr(model, name) is not None:
            raise UsageError(f"The trainer cannot use model.{name}. Leave it out, to train from scratch on bytes.")
    changed = sorted(key for key in _MOE_KEYS if getattr(model, key) != type(model).model_fields[key].default)
    if changed and model.name != "moe":
        raise UsageError(f"model.{changed[0]} means nothing to a {model.name} model. Remove it, or set name: moe.")


def _check_backend(backend: str) -> None:
    if backend == "auto":
        backend = os.environ.get("HYPER_PARALLEL_PLATFORM") or backend
        if backend not in (*NAMES, "auto"):
            raise UsageError(f"HYPER_PARALLEL_PLATFORM is {backend!r}. Use 'torch' or 'mindspore'.")
    wanted = NAMES if backend == "auto" else (backend,)
    if not any(importlib.util.find_spec(name) for name in wanted):
        raise UsageError(
            f"Training needs {' or '.join(wanted)}, which is not installed. Install the `{wanted[0]}` extra."
        )


def _check_output_dir(folder: Path) -> None:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UsageError(
            f"train.checkpoint.output_dir '{folder}' cannot be written: '{nearest}' is not a writable folder."
        )
