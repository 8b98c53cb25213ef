"""The length of a run that is given in passes over its data."""

from __future__ import annotations

from typing import NamedTuple

from hyper_parallel.errors import UsageError
from hyper_parallel.trainer.config import MOST_STEPS, TrainConfig


class Length(NamedTuple):
    steps: int
    samples: int | None = None  # if the epochs end the run
    note: str | None = None


def length_of(train: TrainConfig, epoch: int, steps_done: int, samples_done: int) -> Length:
    """`epoch` is in samples. Earlier steps may have had another batch size."""
    if train.epochs is None:
        return Length(train.max_steps)
    samples = max(1, round(train.epochs * epoch))
    steps = steps_done + -(-max(0, samples - samples_done) // train.global_batch_size)
    if "max_steps" in train.model_fields_set and train.max_steps < steps:
        passes = (samples_done + (train.max_steps - steps_done) * train.global_batch_size) / epoch
        note = f"train.max_steps {train.max_steps} ends the run after {passes:.3g} of its {train.epochs:g} epochs."
        return Length(train.max_steps, None, note)
    if steps > MOST_STEPS:
        raise UsageError(f"train.epochs {train.epochs:g} takes {steps:,} steps, over the limit of {MOST_STEPS:,}.")
    return Length(steps, samples)
