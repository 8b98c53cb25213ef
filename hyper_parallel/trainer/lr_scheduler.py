"""The learning rate of each step."""

from __future__ import annotations

import math

from hyper_parallel.trainer.config import OptimizerConfig

_WSD_DECAY_RATIO = 0.2


def learning_rate(settings: OptimizerConfig, step: int, max_steps: int, peak: float | None = None) -> float:
    """Steps count from 1. The rate would be 0 at step 0 and at its floor after the last, so no step is wasted."""
    warmup, peak = round(settings.lr_warmup_ratio * max_steps), settings.lr if peak is None else peak
    if step <= warmup:
        return peak * step / warmup
    style = settings.lr_decay_style
    share = settings.lr_decay_ratio or (_WSD_DECAY_RATIO if style == "wsd" else 1)
    decay = max(1, min(round(share * max_steps), max_steps - warmup))
    done = max(0, step - 1 - (max_steps - decay)) / decay
    left = 1 if style == "constant" else (1 + math.cos(math.pi * done)) / 2 if style == "cosine" else 1 - done
    return peak * (settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left)
