"""Trains a config for a few steps under its layout and on one process, and compares the two."""

from __future__ import annotations

import contextlib
import tempfile
from typing import Any

from hyper_parallel.errors import RankFailedError, UsageError
from hyper_parallel.platform import NAMES
from hyper_parallel.platform.api import Tensor
from hyper_parallel.runtime import spawn
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.corpus import load_corpus
from hyper_parallel.trainer.data import Batch
from hyper_parallel.trainer.layouts import SIZES, layout_text
from hyper_parallel.trainer.loop import Trainer
from hyper_parallel.trainer.meshes import AXES
from hyper_parallel.trainer.preflight import check_backend, checked
from hyper_parallel.trainer.pretrained import with_model_shape
from hyper_parallel.trainer.shrinking import shrunk, with_few_ranks
from hyper_parallel.verification.api import MOST_RANKS
from hyper_parallel.verification.compare import CALM_EPS, compare
from hyper_parallel.verification.recording import Recorder, Recording
from hyper_parallel.verification.report import VerificationReport


class Verification:
    """The two runs. Making it checks the config, and starts nothing."""

    def __init__(self, config: Config, ranks: int | None, steps: int, across_backends: bool = False) -> None:
        self.notes: list[str] = []
        config = with_model_shape(config)
        if ranks is None:
            config, ranks = with_few_ranks(config, self.notes)
        if not 1 <= ranks <= MOST_RANKS:
            raise UsageError(f"verify runs on 1 to {MOST_RANKS} ranks, not {ranks}. Two on an axis show most faults.")
        self._folder = tempfile.TemporaryDirectory(prefix="verify")  # removed with this object
        config = shrunk(config, ranks, self.notes, self._folder.name)
        # At the full learning rate from the start, so that the weights move.
        optimizer = {"lr_warmup_ratio": 0, "lr_decay_style": "constant", "on_non_finite": "stop", "eps": CALM_EPS}
        train = {"device": "cpu", "max_steps": steps, "audit": False, "optimizer": optimizer}
        config = config.with_values({"train": train, "train.logging": {"eval_steps": 0, "tensorboard": False}})
        backend = check_backend(config.train.backend)
        config = self._with_comparable_precision(config)
        self.ranks, self.parallel = (
            ranks,
            checked(config.with_values({"train.backend": backend}), ranks, uses_output_dir=False),
        )
        other = next(name for name in NAMES if name != backend) if across_backends else backend
        alone = {
            "accelerator": dict.fromkeys(SIZES, 1),
            "gradient_checkpointing": {"activation_checkpoint": "off", "swap_inputs": False},
            "micro_batch_size": None,
            "backend": other,
        }
        self.reference = checked(self.parallel.with_values({"train": alone}), 1, uses_output_dir=False)
        load_corpus(self.parallel)
        if config.model.name == "hf":
            self.notes.append("Dropout is off: that of a transformers model depends on the rank.")

    def run(self, tolerance: float | None = None) -> VerificationReport:
        try:
            (reference,) = spawn(_record_on, (self.reference, True))
            if isinstance(reference, UsageError):
                raise reference
            ranks = spawn(_record_on, (self.parallel, False), self.ranks)
        except RankFailedError as error:
            raise RunFailedError(str(error)) from None
        if refusal := next((each for each in ranks if isinstance(each, UsageError)), None):
            raise RunFailedError(f"One process runs this config, but its layout does not: {refusal}")
        return self.report(reference, [each for each in ranks if isinstance(each, Recording)], tolerance)

    def report(
        self, reference: Recording, ranks: list[Recording], tolerance: float | None = None
    ) -> VerificationReport:
        train = self.parallel.train
        other = self.reference.train.backend
        title = (
            f"{self.parallel.model.name} on {train.backend}: {layout_text(train.accelerator)} against one process"
            + f" on {other}" * (other != train.backend)
        )
        axes = {axis: getattr(train.accelerator, axis) for axis in AXES}
        if train.mixed_precision.enabled:
            reference.dtypes |= {train.mixed_precision.reduce_dtype} - {"float32"}
        return VerificationReport(title, compare(reference, ranks, axes, tolerance), self.notes)

    def _with_comparable_precision(self, config: Config) -> Config:
        precision = config.train.mixed_precision
        if not precision.enabled:
            return config
        if config.model.name == "moe":
            self.notes.append("Mixed precision is off: its rounding sends tokens to other experts.")
            return config.with_values({"train.mixed_precision.enabled": False})
        changes: dict[str, Any] = {
            "initial_loss_scale": min(precision.initial_loss_scale, 1024)
        }  # so that no step is skipped
        if "bfloat16" in (precision.param_dtype, precision.reduce_dtype):
            self.notes.append("float16 stands in for bfloat16, whose rounding would hide faults.")
            changes |= {key: "float16" for key, value in precision.model_dump().items() if value == "bfloat16"}
        return config.with_values({"train.mixed_precision": changes})


class RunFailedError(RuntimeError):
    """One of the two runs did not finish."""


class _RecordedTrainer(Trainer):
    recorder: Recorder

    def gradients(self, batch: Batch, scale: float = 1.0) -> tuple[float, list[Tensor | None]]:
        with self.recorder.watching_outputs() if self.steps_done == 0 else contextlib.nullcontext():
            loss, grads = super().gradients(batch, scale)
        self.recorder.note_gradients(self.parameters, grads, scale)
        return loss, grads


def record(config: Config, is_reference: bool = False) -> Recording:
    """All ranks call it."""
    trainer = _RecordedTrainer(config, resume=False)
    meshes, steps = trainer.meshes, config.train.max_steps
    for part in trainer.parts if config.model.name == "hf" else ():
        part.eval()
    has_last_stage = meshes.world.get_local_rank("pp") == config.train.accelerator.pp - 1
    trainer.recorder = Recorder(trainer.parts, None if is_reference else meshes.world, has_last_stage=has_last_stage)
    trainer.recorder.note_weights()
    for step in range(1, steps + 1):
        row = trainer.step()
        trainer.recorder.recording.numbers.append({"loss": row["loss"], "gradient norm": row["grad_norm"]})
        if step in (1, steps):
            trainer.recorder.note_weights()
    return trainer.recorder.recording


def _record_on(rank: int, config: Config, is_reference: bool) -> Recording | UsageError:
    try:
        return record(config, is_reference)
    except UsageError as error:  # all ranks raise these alike
        return error
