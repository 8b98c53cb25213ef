"""What a checkpoint records of its run, whether a config may continue it, and when one is saved and pruned."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import math
import os
import threading
import time
import warnings
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Literal

import numpy as np
from pydantic import BaseModel, ValidationError

from hyper_parallel.checkpoint import (
    Checkpoint,
    CheckpointError,
    DamagedCheckpointError,
    PendingSave,
    latest_checkpoint,
    list_checkpoints,
    prune_checkpoints,
    save_checkpoint,
)
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.data.samples import Samples
from hyper_parallel.errors import UsageError
from hyper_parallel.models.config import FREE_MODEL_KEYS, ModelConfig
from hyper_parallel.platform import Module
from hyper_parallel.runtime import get_rank
from hyper_parallel.trainer.config import CheckpointConfig, Config, dotted_fields
from hyper_parallel.trainer.origins import Origins
from hyper_parallel.transport.wire import Json

# Exact, so that a user's copy, such as step-00000100-best, is neither resumed nor pruned.
PATTERN = "step-" + "[0-9]" * 8
BEST = "best"
_CHANGE_THE_CURVE = (
    "model.",
    "data.max_seq_len",
    "data.too_long",
    "train.optimizer.",
    "train.mixed_precision.",
    "train.seed",
)


class Progress(BaseModel):
    """The `extra` of a trainer's checkpoint."""

    trainer_version: Literal[1, 2] = 2
    step: int
    samples: int  # read so far: the place in the data, whatever the batch size
    config: Config
    data_fingerprint: str | None = None
    data_version: Literal[1, 2] = 1  # how files become samples. A run keeps the way that it began with
    loss_scaler: dict[str, float] | None = None
    # In the best checkpoint only:
    eval_loss: float | None = None
    eval_fingerprint: str | None = None
    # What `export` and `generate` need beside the weights:
    tokenizer: str | None = None
    chat_template: str | None = None  # if it is not the tokenizer's
    turn_ends: list[int] | None = None  # the tokens that end an answer, if it was trained on chats
    hf_config: Json | None = None
    peft_config: Json | None = None
    origins: Origins | None = None  # if the checkpoint leaves the base out

    @staticmethod
    def of(checkpoint: Checkpoint) -> Progress:
        try:
            return Progress.model_validate(checkpoint.extra)
        except ValidationError:
            raise UsageError(
                f"{checkpoint.path} was not saved by the trainer, or is from a newer version of it. Upgrade "
                "hyper_parallel, or choose another train.checkpoint.output_dir."
            ) from None


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def check_resumable(config: Config) -> None:
    """A quick look at the newest manifest. The ranks check the bytes."""
    folder = config.train.checkpoint.folder
    best = list_checkpoints(folder, BEST) if config.train.checkpoint.keep_best else None
    if best == [] and os.path.lexists(path := folder / BEST) and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"'{path}' is not a checkpoint, and train.checkpoint.keep_best saves there. Move it.")
    if progress := _first_readable([*reversed(list_checkpoints(folder, PATTERN)), *(best or ())]):
        check_same_model(progress, config)


def newest_progress(config: Config) -> Progress | None:
    """What a run of this config would go on from, by the manifests alone."""
    return _first_readable(list_checkpoints(config.train.checkpoint.folder, PATTERN)[::-1])


def _first_readable(paths: Sequence[Path]) -> Progress | None:
    for path in paths:
        with contextlib.suppress(DamagedCheckpointError):
            return Progress.of(Checkpoint(path))
    return None


def check_same_model(progress: Progress, config: Config) -> None:
    theirs, ours = _identity(_as_recorded_now(progress.config, config).model), _identity(config.model)
    if progress.origins and config.model.weights_path:  # its fingerprints tell the base, under any name
        del ours["weights_path"]
    if found := [f"model.{k} is {theirs[k]!r} there but {ours[k]!r} here" for k in ours if ours[k] != theirs[k]]:
        raise UsageError(
            f"'{config.train.checkpoint.output_dir}' holds the checkpoints of a different model: "
            f"{'; '.join(found[:4])}. Restore the settings to resume, or choose another train.checkpoint.output_dir."
        )
    if progress.origins:
        progress.origins.check_base(config.model, Origins.of(config.model).base)
        progress.origins.check_adapter(config.model)


def changed_settings(saved: Config, config: Config, *, goes_by_micro_batch: bool = False) -> list[str]:
    """Those that make the rest of the run differ from what it would have been."""
    keys = [
        key
        for key, field in dotted_fields().items()
        if key.startswith(_CHANGE_THE_CURVE) and not isinstance(field.default, BaseModel)
    ]
    keys += ["train.max_steps", "train.global_batch_size", *["train.micro_batch_size"] * goes_by_micro_batch]
    changes, both = [], (_as_recorded_now(saved, config), config)
    configs = [each.model_copy(update={"model": _with_lora_spelled_out(each.model)}) for each in both]
    for key in keys:
        old, new = (functools.reduce(getattr, key.split("."), each) for each in configs)
        changes += [f"{key} from {old} to {new}"] * (old != new)
    return changes


def with_its_router_loss(config: Config, given: Config, progress: Progress | None) -> Config:
    """A run that began before a Mixtral's router loss followed its config.json keeps the loss that it began with.

    `config` is the `given` one with the model's shape.
    """
    if progress is None or config.model.router_aux_loss_scope == "layer":
        return config
    saved = progress.config.model
    if saved.router_aux_loss_scope != "layer" or "router_aux_loss_scope" in given.model.model_fields_set:
        return config
    keys = {"router_aux_loss_scope", "router_aux_loss_coef"} - given.model.model_fields_set
    return config.with_values({"model": saved.model_dump(include=keys)})


def _as_recorded_now(saved: Config, config: Config) -> Config:
    """Earlier versions left the defaults in for these sizes of an hf model. Loading compares the real ones."""
    if not saved.model.name == config.model.name == "hf":
        return saved
    keys = [
        key for key in ("num_hidden_layers", "vocab_size") if getattr(saved.model, key) == getattr(ModelConfig(), key)
    ]
    return saved.with_values({"model": config.model.model_dump(include=set(keys))})


def _with_lora_spelled_out(model: ModelConfig) -> ModelConfig:
    """So that two ways to write the same adapters are equal."""
    lora = model.lora
    targets = lora.target_modules and sorted(set(lora.target_modules))
    spelled = lora.model_copy(update={"alpha": float(lora.lora_alpha), "target_modules": targets or None})
    return model.model_copy(update={"lora": spelled})


def _identity(model: ModelConfig) -> Json:
    values = _with_lora_spelled_out(model).model_dump(exclude=FREE_MODEL_KEYS)
    values |= {f"lora.{key}": value for key, value in values.pop("lora").items() if key != "dropout"}
    # By the last name alone: a run may move to a machine that keeps its files elsewhere.
    paths = {key: values[key] and PurePath(values[key]).name for key in ("weights_path", "tokenizer_path")}
    values["lora.adapter_path"] = model.lora.adapter_path and PurePath(model.lora.adapter_path).name
    values["router_bias_update_rate"] = "above 0" if model.router_bias_update_rate else 0  # whether there is a bias
    return {**values, **paths, "num_key_value_heads": model.kv_heads, "head_dim": model.head_size}


def fingerprint_of(held_out: Samples) -> str:
    """It tells whether two held-out losses compare. A spread of the samples stands for all."""
    digest, count = hashlib.sha256(str(len(held_out)).encode()), len(held_out)
    for index in np.linspace(0, count - 1, min(count, 256)).astype(int).tolist():
        for array in held_out[index]:
            digest.update(np.asarray(array, np.int64).tobytes())
    return digest.hexdigest()


class CheckpointManager:
    """All ranks call its methods together.

    The best checkpoint records its own loss and is replaced by one rename, so no crash can part the two. It has no
    optimizer state and is never resumed from. It is committed before a later step's: a run that resumes either finds
    it, or evaluates that step again.
    """

    def __init__(
        self,
        settings: CheckpointConfig,
        parts: Sequence[Module],
        optimizer: object,
        eval_fingerprint: str | None,
        trained_only: bool = False,
    ) -> None:
        self._settings, self._parts, self._optimizer = settings, parts, optimizer
        self.eval_fingerprint, self._trained_only = eval_fingerprint, trained_only
        self._pending: PendingSave | None = None
        self._pruning: threading.Thread | None = None
        self._saved_at = time.monotonic()
        self.has_saved = False  # whether one to resume from has been finished
        self.best: Progress | None = None
        self._rival: Progress | None = None  # what is in the best one's place, but was judged on other data

    @property
    def best_loss(self) -> float:
        return math.inf if self.best is None or self.best.eval_loss is None else self.best.eval_loss

    def find_best(self) -> None:
        try:
            found = latest_checkpoint(self._settings.folder, BEST)
        except DamagedCheckpointError:  # it has been warned of, and the next evaluation replaces it
            return
        if found:
            progress = Progress.of(found)
            if progress.eval_fingerprint == self.eval_fingerprint:
                self.best = progress
            else:
                self._rival = progress

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.done()

    @property
    def is_late(self) -> bool:
        """By this rank's own clock."""
        return 0 < 60 * self._settings.save_minutes <= time.monotonic() - self._saved_at

    def is_due(self, step: int) -> bool:
        return self._settings.save_steps > 0 and step % self._settings.save_steps == 0

    def save(self, progress: Progress, *, wait: bool) -> None:
        self._save(checkpoint_name(progress.step), progress, self._optimizer, wait)
        self._saved_at = time.monotonic()

    def save_best(self, progress: Progress) -> None:
        if rival := self._rival:
            ObjectCollectives("setting the earlier best checkpoint aside").on_first(lambda: self._set_aside(rival.step))
        self._save(BEST, progress, None, False)
        self.best, self._rival = progress, None

    def settle(self) -> None:
        """Wait for the save in the background, if there is one, and raise its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.wait()
            self._finished(pending.path)

    def finish_pruning(self) -> None:
        if self._pruning:
            self._pruning.join()

    def _save(self, name: str, progress: Progress, optimizer: object, wait: bool) -> None:
        self.settle()
        path, extra = self._settings.folder / name, progress.model_dump(mode="json")
        background = self._settings.background and not wait
        self._pending = save_checkpoint(
            path, self._parts, optimizer, extra=extra, background=background, trained_only=self._trained_only
        )
        if self._pending is None:
            self._finished(path)

    def _set_aside(self, step: int) -> None:
        best = self._settings.folder / BEST
        paths = (best.with_name(f"{BEST}-{checkpoint_name(step)}" + f"-{n}" * (n > 1)) for n in itertools.count(1))
        aside = best.rename(next(itertools.filterfalse(os.path.lexists, paths)))
        warnings.warn(f"'{best}' was not chosen on this held-out data, so it is now '{aside}'.", stacklevel=2)

    def _finished(self, newest: Path) -> None:
        self.has_saved |= newest.name != BEST
        if get_rank() == 0 and self._settings.keep_last and newest.name != BEST:
            # In a thread, since all ranks would wait while this one deletes a file of each.
            self._pruning = threading.Thread(target=self._prune_after, args=(self._pruning, newest), daemon=True)
            self._pruning.start()

    def _prune_after(self, earlier: threading.Thread | None, newest: Path) -> None:
        if earlier:
            earlier.join()
        try:
            prune_checkpoints(newest.parent, self._settings.keep_last, PATTERN, newest=newest)
        except (OSError, CheckpointError) as error:  # not worth the run
            warnings.warn(f"Could not remove an old checkpoint: {error}", stacklevel=2)
