"""Finds what a split block returns or keeps that its unsplit self does not, such as a mean over a rank's features.

The split layers return the same bits in both runs. So a result of the same shape should agree almost exactly, and one
that shrinks, such as the attention weights, should be made of the whole's slices.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from hyper_parallel.platform import Tensor, memory, ops
from hyper_parallel.tensor_parallel.trial import Run, Setting, Trial
from hyper_parallel.transport.arrays import FLOAT_DTYPES, HALF_DTYPES, Array

# Of the norm. Both runs get the same bits, so only the order of a kernel's sums can differ.
TOLERANCE, COARSE_TOLERANCE, _ROUNDING = 2e-3, 3e-2, 1e-6
_MOST_SLICES, _MOST_COLUMNS = 16, 256


def wrong_results(
    trial: Trial, reading: Setting, split: Run, whole: Run, on_any_rank: Callable[[bool], bool]
) -> list[str]:
    """Those on this rank. `whole` is the run under `reading`."""
    # Otherwise values may differ for no fault, and it only counts whether they depend on another rank's features.
    is_exact = not (split.drawing or split.other_draws or reading.counts)
    tolerance = COARSE_TOLERANCE if split.is_coarse else TOLERANCE
    alike = {key for key, value in split.results.items() if _shape(value) == _shape(whole.results.get(key))}
    gaps = {key: _gap(split, whole, key) for key in split.results if is_exact or key in alike}
    suspects = [key for key, gap in gaps.items() if gap > (_ROUNDING if key in alike else tolerance)]
    if not on_any_rank(bool(suspects)):
        return []
    wrong = {key for key in suspects if is_exact and gaps[key] > tolerance}
    for rank in (0, trial.group.size - 1):
        other_split = trial.run(Setting(in_eval=reading.in_eval, altered=rank))
        other_whole = trial.run(reading._replace(altered=rank), split)
        if rank != trial.group.index:
            # It comes from a collective of the block's own, or cannot be repeated.
            suspects = [key for key in suspects if not _gap(split, other_split, key)]
            wrong |= {key for key in suspects if key in alike and _gap(whole, other_whole, key) > _ROUNDING}
    return [key for key in suspects if key in wrong]


def is_near(first: Tensor, second: Tensor, is_coarse: bool) -> bool:
    if first.shape != second.shape:
        return False
    dtype = memory.dtype_name(first)
    tolerance = COARSE_TOLERANCE if is_coarse or dtype in HALF_DTYPES else TOLERANCE if dtype in FLOAT_DTYPES else 0
    return not _distance(first, second) > tolerance


def _shape(result: Tensor | float | None) -> object:
    return tuple(result.shape) if memory.is_tensor(result) else type(result)


def _gap(first: Run, second: Run, key: str) -> float:
    """0 where nothing can be said."""
    own, other = first.results[key], second.results.get(key)
    if isinstance(own, float) and isinstance(other, float):
        return _ratio(abs(own - other), abs(other)) if math.isfinite(own - other) else 0
    if not (memory.is_tensor(own) and memory.is_tensor(other)) or own.ndim != other.ndim:
        return 0
    dims = [dim for dim in range(own.ndim) if own.shape[dim] != other.shape[dim]]
    if len(dims) == 1 and all(own.shape) and all(other.shape):
        return _distance_of_slices(_slices(own, dims[0]), _slices(other, dims[0]))
    return 0 if dims else _distance(own, other)


def _distance(first: Tensor, second: Tensor) -> float:
    if not all(first.shape):
        return 0
    first, second = _finite(first), _finite(second)
    return _ratio(float(ops.norm([first - second], 2)), float(ops.norm([second], 2)))


def _distance_of_slices(part: Array, whole: Array) -> float:
    """Each from the nearest of the whole's, since heads may be repeated, or folded into the batch."""
    part = part[:: math.ceil(len(part) / _MOST_SLICES)]
    nearest = [np.square(whole - row).sum(1).min() for row in part]
    return _ratio(math.sqrt(sum(nearest)), float(np.linalg.norm(part)))


def _slices(tensor: Tensor, dim: int) -> Array:
    """A row for each, with a sample of its elements."""
    rows = memory.contiguous(ops.transpose(memory.alias(tensor), 0, dim)).reshape((tensor.shape[dim], -1))
    columns = np.random.default_rng(0).integers(rows.shape[1], size=_MOST_COLUMNS)
    sample = ops.index_select(_finite(rows), 1, memory.from_numpy(columns, memory.device_of(rows)))
    return memory.to_numpy(sample).astype(np.float64)


def _ratio(difference: float, size: float) -> float:
    return difference / size if size else math.inf if difference else 0


def _finite(tensor: Tensor) -> Tensor:
    """A row that a mask hides wholly may be NaN, and must not hide the others."""
    tensor = ops.cast(memory.alias(tensor), "float32")
    return ops.where((tensor > -math.inf) & (tensor < math.inf), tensor, 0.0)
