"""Everything that can be checked without a framework, and so before any rank starts."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

from hyper_parallel.errors import UsageError
from hyper_parallel.models.moe_config import MOE_KEYS
from hyper_parallel.platform import NAMES
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.layouts import fit_to_ranks
from hyper_parallel.trainer.metrics import check_files_are_ours
from hyper_parallel.trainer.pretrained import with_model_shape
from hyper_parallel.trainer.resume import check_resumable


def checked(config: Config, world_size: int, *, uses_output_dir: bool = True) -> Config:
    """The config with the model's shape and the layout resolved, after checking that so many ranks can run it."""
    check_backend(config.train.backend)
    config = fit_to_ranks(with_model_shape(config), world_size)
    _check_features(config)
    if uses_output_dir:
        _check_output_dir(config.train.checkpoint.folder)
        check_files_are_ours(config.train.checkpoint.folder)
        check_resumable(config)
    return config


def _check_features(config: Config) -> None:
    model, logging = config.model, config.train.logging
    if model.lora.r and model.name != "hf":
        raise UsageError(f"model.lora is for transformers models, not for our {model.name}. Set model.name to hf.")
    if logging.eval_steps and config.data.eval_path is None and not config.data.eval_ratio:
        raise UsageError("train.logging.eval_steps has nothing to evaluate on. Set data.eval_path or data.eval_ratio.")
    if logging.tensorboard and importlib.util.find_spec("tensorboardX") is None:
        raise UsageError("train.logging.tensorboard needs tensorboardX. Install the `tensorboard` extra.")
    changed = sorted(key for key in MOE_KEYS if getattr(model, key) != type(model).model_fields[key].default)
    if changed and model.name != "moe":
        raise UsageError(f"model.{changed[0]} means nothing to a {model.name} model. Remove it, or set name: moe.")
    if model.name == "moe" and model.mlp_bias:
        raise UsageError("Experts have no biases. Leave model.mlp_bias out.")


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
