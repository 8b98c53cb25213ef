"""Maths on MindSpore."""

from __future__ import annotations

import math
from collections.abc import Sequence

import mindspore
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.mindspore.memory import NATIVE_DTYPES, MindSporeMemory
from hyper_parallel.transport.arrays import Array

_MEMORY = MindSporeMemory()


class MindSporeOps:
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        native = NATIVE_DTYPES[dtype]
        return tensor if tensor.dtype == native else ops.cast(tensor, native)

    def cat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        return ops.cat(tuple(tensors), dim)

    def narrow(self, tensor: Tensor, dim: int, start: int, length: int) -> Tensor:
        return mint.narrow(tensor, dim, start, length)

    def transpose(self, tensor: Tensor, first: int, second: int) -> Tensor:
        return mint.transpose(tensor, first, second)

    def norm(self, tensors: Sequence[Tensor], order: float) -> Tensor:
        tensors = [_MEMORY.contiguous(tensor) for tensor in tensors]
        if _MEMORY.device_of(tensors[0]) == "cpu":
            with np.errstate(all="ignore"):
                norms = np.array([_host_norm(_MEMORY.host_array(tensor), order) for tensor in tensors])
                return Tensor.from_numpy(np.array(_host_norm(norms, order), np.float32))
        parts = [mint.linalg.vector_norm(ops.cast(tensor, mindspore.float32), order) for tensor in tensors]
        return mint.linalg.vector_norm(mint.stack(parts), order)

    def clamp_max(self, tensor: Tensor, limit: float) -> Tensor:
        return ops.select(tensor > limit, ops.full_like(tensor, limit), tensor)


def _host_norm(array: Array, order: float) -> float:
    if array.itemsize < 4:
        array = array.astype(np.float32)
    if order == math.inf:
        return float(np.abs(array).max(initial=0))
    return float(np.linalg.norm(array, order)) if array.size else 0.0
