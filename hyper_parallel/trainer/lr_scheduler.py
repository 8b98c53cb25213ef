"""The learning rate of each step."""

from __future__ import annotations

import math

from hyper_parallel.trainer.config import OptimizerConfig


def learning_rate(settings: OptimizerConfig, step: int, max_steps: int, peak: float | None = None) -> float:
    """Steps count from 1. The rate would be 0 at step 0 and at its floor after the last, so no step is wasted."""
    warmup, peak = round(settings.lr_warmup_ratio * max_steps), settings.lr if peak is None else peak
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / max(1, max_steps - warmup)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[settings.lr_decay_style]
    return peak * (settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left)
