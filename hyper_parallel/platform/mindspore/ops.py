"""Maths on MindSpore."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import mindspore
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.mindspore import ops_host, ops_unrecorded
from hyper_parallel.platform.mindspore.memory import NATIVE_DTYPES, MindSporeMemory
from hyper_parallel.platform.mindspore.ops_attention import MindSporeAttentionOps
from hyper_parallel.platform.mindspore.ops_basic import batched_matmul, cast_like, select_rows, softmax, zeros_from
from hyper_parallel.platform.mindspore.ops_experts import MindSporeExpertOps
from hyper_parallel.platform.mindspore.ops_layers import MindSporeLayerOps
from hyper_parallel.platform.mindspore.placement import on_ascend
from hyper_parallel.transport.arrays import DTYPES, Array

_MEMORY = MindSporeMemory()


class MindSporeOps(MindSporeLayerOps, MindSporeAttentionOps, MindSporeExpertOps):
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        native = NATIVE_DTYPES[dtype]
        if tensor.dtype == native:
            return tensor
        if dtype == "float32" and ops_unrecorded.takes(tensor):
            return ops_unrecorded.cast(tensor, dtype)
        return tensor.to(native)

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
                return _MEMORY.host_tensor(np.array(_host_norm(norms, order), np.float32))
        parts = [mint.linalg.vector_norm(self.cast(tensor, "float32"), order) for tensor in tensors if tensor.size]
        return mint.linalg.vector_norm(mint.stack(parts), order) if parts else _MEMORY.zeros((), "float32", "npu")

    def clamp_max(self, tensor: Tensor, limit: float) -> Tensor:
        return ops.select(tensor > limit, _filled(tensor.shape, limit, tensor), tensor)

    def split(self, tensor: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
        # The backward of `mint.split` is wrong when its gradients are views, such as those that `cat` hands back.
        starts = itertools.accumulate(sizes, initial=0)
        return [mint.narrow(tensor, dim, start, size) for start, size in zip(starts, sizes)]

    def pad(self, tensor: Tensor, dim: int, before: int, after: int, value: float = 0) -> Tensor:
        def margin(length: int) -> Tensor:
            return _filled(_resized(tensor, dim, length), value, tensor)

        return ops.cat((margin(before), tensor, margin(after)), dim)

    def sum(self, tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if ops_unrecorded.takes(tensor) and tensor.ndim:
            return ops_unrecorded.total(tensor, dim, keepdim)
        if tensor.size:
            return mint.sum(tensor, dim, keepdim)
        shape = np.empty(tensor.shape).sum(dim, keepdims=keepdim).shape
        return zeros_from(shape, self.cast(tensor, "int64") if tensor.dtype == mindspore.bool else tensor)

    def mean(self, tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return ops.mean(tensor, dim, keepdim) if tensor.size else self.sum(tensor, dim, keepdim) * math.nan

    def max(self, tensor: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return ops.amax(tensor, dim, keepdim) if tensor.size else self.sum(tensor, dim, keepdim)

    def exp(self, tensor: Tensor) -> Tensor:
        return mint.exp(tensor)

    def log(self, tensor: Tensor) -> Tensor:
        return mint.log(tensor)

    def cos(self, tensor: Tensor) -> Tensor:
        return mint.cos(tensor)

    def sin(self, tensor: Tensor) -> Tensor:
        return mint.sin(tensor)

    def sigmoid(self, tensor: Tensor) -> Tensor:
        return mint.sigmoid(tensor)

    def tanh(self, tensor: Tensor) -> Tensor:
        # The CPU's kernel is off by 1e-4 where it nears 1, and a soft cap multiplies that.
        return mint.tanh(tensor) if _MEMORY.device_of(tensor) == "npu" else mint.sigmoid(tensor * 2) * 2 - 1

    def softmax(self, tensor: Tensor, dim: int) -> Tensor:
        return softmax(tensor, dim)

    def logsumexp(self, tensor: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        if not tensor.size:
            return self.sum(tensor, dim, keepdim)
        if ops_unrecorded.takes(tensor) and tensor.ndim and tensor.dtype == mindspore.float32:
            return ops_unrecorded.logsumexp(tensor, dim, keepdim)
        # `ops.logsumexp` differentiates through its maximum, slowly, and gives NaN for a row of -inf.
        peak = ops.amax(_MEMORY.alias(tensor), dim, True)
        peak = self.where(ops.isfinite(peak), peak, 0)
        result = mint.log(mint.sum(mint.exp(tensor - peak), dim, True)) + peak
        return result if keepdim else ops.squeeze(result, dim)

    def equal(self, tensor: Tensor, other: Tensor | float) -> Tensor:
        return ops_unrecorded.equal(tensor, other) if ops_unrecorded.takes(tensor, other) else mint.eq(tensor, other)

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
        if ops_unrecorded.takes(condition, chosen, otherwise):
            return ops_unrecorded.where(condition, chosen, otherwise)
        other = cast_like(otherwise, chosen) if isinstance(otherwise, Tensor) else _filled((), otherwise, chosen)
        shape = np.broadcast_shapes(condition.shape, chosen.shape, other.shape)
        if not math.prod(shape):
            return zeros_from(shape, chosen, other)
        return ops.select(*[t if t.shape == shape else ops.broadcast_to(t, shape) for t in (condition, chosen, other)])

    def matmul(self, left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
        if ops_host.takes(left, right):
            return ops_host.matmul(left, right, transpose_right)
        return batched_matmul(left, right, transpose_right)

    def index_select(self, tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
        return select_rows(tensor, dim % tensor.ndim, indices)

    def take_along_dim(self, tensor: Tensor, indices: Tensor, dim: int) -> Tensor:
        if ops_unrecorded.takes(tensor, indices):
            return ops_unrecorded.take_along_dim(tensor, indices, dim)
        return mint.gather(tensor, dim, indices) if indices.size else zeros_from(indices.shape, tensor)

    def index_add(self, tensor: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        if not rows.size:
            return tensor + zeros_from(tensor.shape, rows)
        return ops.tensor_scatter_add(tensor, indices.reshape((-1, 1)), rows)  # `index_add` changes its input


def _resized(tensor: Tensor, dim: int, length: int) -> tuple[int, ...]:
    shape = list(tensor.shape)
    shape[dim] = length
    return tuple(shape)


def _filled(shape: tuple[int, ...], value: float, like: Tensor) -> Tensor:
    if on_ascend():
        return mint.full(shape, value, dtype=like.dtype)
    return _MEMORY.host_tensor(np.full(shape, value, DTYPES[_MEMORY.dtype_name(like)]))


def _host_norm(array: Array, order: float) -> float:
    if array.itemsize < 4:
        array = array.astype(np.float32)
    if order == math.inf:
        return float(np.abs(array).max(initial=0))
    return float(np.linalg.norm(array, order)) if array.size else 0.0
