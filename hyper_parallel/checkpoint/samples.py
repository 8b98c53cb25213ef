"""Tells copies of a weight from different weights that were given one name, by a few of their elements."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.checkpoint.holdings import values_of
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor

_LENGTH = 16


def sample(parts: Iterable[tuple[Tensor, Box | None]]) -> list[float]:
    memory, total = get_platform().memory, np.zeros(_LENGTH)
    for tensor, box in parts:
        if count := min(box.size if box else 0, _LENGTH):
            if memory.device_of(tensor) != "cpu":  # so that little leaves the device
                tensor = memory.alias(memory.contiguous(tensor), (count,))
            total[:count] += values_of(tensor, Box.whole((count,)), copy=False).real.astype(np.float64)
    return list(map(float, total))


def are_apart(first: list[float], second: list[float]) -> bool:
    """Rounding may make true copies drift a little, and that must not cost a checkpoint."""
    if first == second:
        return False
    return sum(abs(a - b) for a, b in zip(first, second)) > 0.01 * sum(map(abs, first + second)) + 1e-6
