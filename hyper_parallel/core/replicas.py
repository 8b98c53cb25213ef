"""Tells whether ranks hold the same values, from a few numbers. Each caller has its own moment and tolerance."""

from __future__ import annotations

import numpy as np

from hyper_parallel.platform import Tensor, memory
from hyper_parallel.transport.arrays import Array


def leading_values(tensor: Tensor, count: int, *, copy: bool = False) -> Array:
    """The first elements, flat: of a shard, those before its padding. Unless `copy`, they may lie in its memory."""
    tensor = memory.alias(tensor)
    if memory.device_of(tensor) == "cpu" and memory.is_contiguous(tensor):
        values = memory.host_array(tensor)[:count]
        return values.copy() if copy else values
    return memory.to_numpy(memory.alias(memory.contiguous(tensor), (count,)))  # so that little leaves a device


def fingerprint(tensor: Tensor, count: int, width: int) -> Array:
    """The first `count` elements in rows of `width`, summed in float64. Near tensors have near fingerprints."""
    values = leading_values(tensor, count) if count else np.zeros(0)
    values = values.view(values.real.dtype) if values.dtype.kind == "c" else values
    in_rows = values.size - values.size % width
    with np.errstate(invalid="ignore", over="ignore"):
        folded: Array = values[:in_rows].reshape(-1, width).sum(0, dtype=np.float64)
        folded[: values.size - in_rows] += values[in_rows:].astype(np.float64)
    return folded
