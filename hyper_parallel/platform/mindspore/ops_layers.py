"""The ops of a transformer's layers on MindSpore: fused on Ascend, composed of simpler ones elsewhere."""

from __future__ import annotations

import functools
from collections.abc import Callable

import mindspore
import numpy as np
from mindspore import Tensor, mint, ops
from mindspore.common.initializer import Initializer, initializer

from hyper_parallel.platform.api import Shape
from hyper_parallel.platform.mindspore.memory import NATIVE_DTYPES, MindSporeMemory
from hyper_parallel.platform.mindspore.ops_empty import zeros_from
from hyper_parallel.transport.arrays import Array

_MEMORY = MindSporeMemory()
_HALVES = (mindspore.float16, mindspore.bfloat16)
_HIDDEN = -1e30  # added to a score; -inf would make NaN of a query that sees nothing


class _Drawn(Initializer):
    def __init__(self, draw: Callable[[], Array]) -> None:
        super().__init__()
        self._draw = draw

    def _initialize(self, array: Array) -> None:
        array[...] = self._draw()


class MindSporeLayerOps:
    def lazy_parameter(self, shape: Shape, dtype: str, draw: Callable[[], Array]) -> tuple[Tensor, bool]:
        return mindspore.Parameter(initializer(_Drawn(draw), shape, NATIVE_DTYPES[dtype])), True

    def linear(self, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if tensor.size and weight.size:
            return ops.dense(tensor, weight, bias)
        zeros = zeros_from((*tensor.shape[:-1], weight.shape[0]), tensor, weight)
        return zeros if bias is None else zeros + bias

    def embedding(self, ids: Tensor, weight: Tensor) -> Tensor:
        return select_rows(weight, 0, ids)

    def rms_norm(self, tensor: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not tensor.size:
            return zeros_from(tensor.shape, tensor, weight)
        if _on_npu(tensor):
            return ops.rms_norm(tensor, weight, eps)[0]
        wide = _widened(tensor)
        return _cast(wide * mint.rsqrt(ops.mean(mint.square(wide), -1, True) + eps), tensor) * weight

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if _on_npu(gate):
            return ops.swiglu(ops.cat((gate, up), -1), -1)
        return ops.silu(gate) * up

    def rotary(self, tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if not tensor.size:
            return zeros_from(tensor.shape, tensor)
        if _on_npu(tensor):
            return ops.rotary_position_embedding(tensor, cos, sin, 0)
        half = tensor.shape[-1] // 2
        first, second = mint.narrow(tensor, -1, 0, half), mint.narrow(tensor, -1, half, half)
        return tensor * cos + ops.cat((-second, first), -1) * sin

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        if not (query.size and key.size):
            return zeros_from((*query.shape[:-1], value.shape[-1]), query, key, value)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        visible = mask
        if causal:
            triangle = _triangle(query.shape[2], key.shape[2], _MEMORY.device_of(query))
            visible = triangle if mask is None else mint.logical_and(mask, triangle)
        attend = _flash_attention if _on_npu(query) and query.dtype in _HALVES else _composed_attention
        output = attend(query, key, value, visible, scale)
        if mask is None or visible is None:
            return output
        return output * _cast(mint.any(visible, -1, True), output)

    def cross_entropy(self, logits: Tensor, labels: Tensor, ignore_index: int = -100) -> Tensor:
        logits = ops.cast(logits, mindspore.float32)
        if not labels.size:
            return zeros_from((), logits)
        rows, labels = logits.reshape((-1, logits.shape[-1])), labels.reshape((-1, 1))
        counted = labels != ignore_index
        picked = mint.gather(ops.log_softmax(rows, -1), 1, labels * _cast(counted, labels))
        return -mint.sum(ops.select(counted, picked, ops.zeros_like(picked)))


def select_rows(tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
    if tensor.size and indices.size:
        return ops.gather(tensor, indices, dim)
    return zeros_from((*tensor.shape[:dim], *indices.shape, *tensor.shape[dim + 1 :]), tensor)


def batched_matmul(left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
    if not (left.size and right.size):
        return zeros_from((*left.shape[:-1], right.shape[-2 if transpose_right else -1]), left, right)
    product: Tensor = _matmul_kernel(left.ndim > 2, transpose_right)(left, right)
    return product


@functools.cache
def _matmul_kernel(batched: bool, transpose_right: bool) -> ops.BatchMatMul | ops.MatMul:
    # On the CPU these take a fifth of the time of `@`.
    return (ops.BatchMatMul if batched else ops.MatMul)(transpose_b=transpose_right)


def _composed_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    batch, heads, length, width = query.shape
    # The query heads that share a key head become one long run of queries, so keys are never repeated.
    runs = (query * scale).reshape((batch, key.shape[1], -1, width))
    scores = _widened(batched_matmul(runs, key, transpose_right=True))
    if visible is not None:
        bias = _cast(mint.logical_not(visible), scores) * _HIDDEN
        scores = (scores.reshape((batch, heads, length, -1)) + bias).reshape(scores.shape)
    return batched_matmul(_cast(ops.softmax(scores, -1), value), value).reshape((batch, heads, length, -1))


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    hidden = None
    if visible is not None:
        leading = (1, 1, 1, 1, *visible.shape)[-4:-2]
        shape = (*((1, 1) if leading == (1, 1) else (query.shape[0], leading[1])), query.shape[2], key.shape[2])
        hidden = ops.broadcast_to(mint.logical_not(visible), shape)
    return ops.flash_attention_score(
        query, key, value, query.shape[1], attn_mask=hidden, scalar_value=scale, input_layout="BNSD"
    )


@functools.lru_cache(maxsize=4)
def _triangle(queries: int, keys: int, device: str) -> Tensor:
    return _MEMORY.from_numpy(np.tri(queries, keys, dtype=bool), device)


def _on_npu(tensor: Tensor) -> bool:
    return _MEMORY.device_of(tensor) == "npu" and tensor.size > 0


def _widened(tensor: Tensor) -> Tensor:
    return ops.cast(tensor, mindspore.float32) if tensor.dtype in _HALVES else tensor


def _cast(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.dtype == like.dtype else ops.cast(tensor, like.dtype)
