"""Ops on CPU tensors that no gradient passes through, as inside a custom node, in numpy.

MindSpore never frees the block that holds an op's axis, flag or dtype, and broadcasts and reduces element by element.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor

from hyper_parallel.platform.common.strided import strided_array
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.ops_basic import false_when_compiled
from hyper_parallel.platform.mindspore.placement import on_ascend
from hyper_parallel.transport.arrays import Array

_MEMORY = MindSporeMemory()
_DTYPES = {mindspore.float32: "float32", mindspore.int64: "int64", mindspore.bool: "bool"}


@false_when_compiled
def takes(*operands: Tensor | float) -> bool:
    return not on_ascend() and all(isinstance(each, (int, float)) or _is_unrecorded(each) for each in operands)


def _is_unrecorded(tensor: Tensor) -> bool:
    dtype = _DTYPES.get(tensor.dtype) if type(tensor) is Tensor else None
    return (
        dtype is not None and not (dtype == "float32" and private.is_recording()) and _MEMORY.is_plain([tensor], dtype)
    )


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def on_tensors(*arguments: object) -> Tensor:
        arrays = [strided_array(_MEMORY, each) if isinstance(each, Tensor) else each for each in arguments]
        with np.errstate(all="ignore"):
            return _MEMORY.host_tensor(np.asarray(function(*arrays), order="C"))

    return on_tensors


@_on_arrays
def cast(array: Array, dtype: str) -> Array:
    return array.astype(dtype)


@_on_arrays
def total(array: Array, dim: int | None, keepdim: bool) -> Any:
    # numpy adds pairwise only along the innermost dim. Elsewhere the error would grow with the length.
    is_pairwise = array.flags.c_contiguous and dim in (None, -1, array.ndim - 1)
    if is_pairwise or array.dtype != np.float32:
        return array.sum(dim, keepdims=keepdim)
    return array.sum(dim, np.float64, keepdims=keepdim).astype(np.float32)


@_on_arrays
def logsumexp(array: Array, dim: int, keepdim: bool) -> Any:
    peak = array.max(dim, keepdims=True)
    peak[~np.isfinite(peak)] = 0
    terms = array - peak
    result = np.log(np.exp(terms, out=terms).sum(dim, keepdims=True)) + peak
    return result if keepdim else result.squeeze(dim)


@_on_arrays
def equal(array: Array, other: Array | float) -> Any:
    return array == (np.asarray(other, np.float32) if array.dtype == np.float32 else other)


@_on_arrays
def where(condition: Array, chosen: Array, otherwise: Array | float) -> Array:
    return np.where(condition, chosen, np.asarray(otherwise).astype(chosen.dtype, copy=False))


@_on_arrays
def take_along_dim(array: Array, indices: Array, dim: int) -> Array:
    return np.take_along_axis(array, indices, dim)
