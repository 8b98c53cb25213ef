"""Tells whether ranks hold the same values, from a few numbers. Each caller has its own moment and tolerance."""

from __future__ import annotations

import math
import zlib

import numpy as np

from hyper_parallel.dtensor.layout import Layout
from hyper_parallel.platform import Tensor, memory, ops
from hyper_parallel.transport.arrays import FLOAT_DTYPES, Array

_FOLD = 251  # a prime, so that the rows of a weight do not line up
_TOLERANCE = 1e-5  # of their mean size. Only kernels that sum in no fixed order need any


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


def folded(parameter: Tensor, layout: Layout | None, device: str) -> Tensor:
    """Which part this rank holds, then sums over all its elements: a step may move only a few rows of a table."""
    count = layout.local_count if layout else math.prod(memory.shape_of(parameter))
    box = np.array([zlib.crc32(repr(layout.box if layout else count).encode()) >> 8], np.float32)
    if not count or memory.device_of(parameter) == "cpu" or memory.dtype_name(parameter) not in FLOAT_DTYPES:
        sums = fingerprint(parameter, count, _FOLD).astype(np.float32)
        return memory.from_numpy(np.concatenate([box, sums]), device)
    flat = ops.cast(memory.alias(memory.contiguous(parameter), (count,)), "float32")
    rows = ops.pad(flat, 0, 0, -count % _FOLD).reshape((-1, _FOLD))
    return ops.cat([memory.from_numpy(box, device), ops.sum(rows, 0)], 0)


def differs(values: Array) -> bool:
    """Whether the rows, one for each rank, do."""
    return bool(np.isfinite(values).all() and np.ptp(values, 0).sum() > _TOLERANCE * np.abs(values[0]).sum())
