"""The ops that have fused kernels on Ascend. Elsewhere they are composed of simpler ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import mindspore
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.api import Shape
from hyper_parallel.platform.api.ops import AdamWStep
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.autograd import MindSporeAutograd
from hyper_parallel.platform.mindspore.memory import MindSporeMemory

_MEMORY, _AUTOGRAD = MindSporeMemory(), MindSporeAutograd()
_BLOCK = 1 << 15  # elements: a dozen passes over this many stay in the cache
_HALVES = (mindspore.float16, mindspore.bfloat16)
_HIDDEN = -1e30  # added to a score; -inf would make NaN of a query that sees nothing


class MindSporeLayerOps:
    slow_on_host = ("adamw", "attention", "cross_entropy", "linear", "rms_norm", "rotary", "swiglu")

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

    def adamw(
        self,
        parameters: Sequence[Tensor],
        grads: Sequence[Tensor],
        exp_avgs: Sequence[Tensor],
        exp_avg_sqs: Sequence[Tensor],
        step: AdamWStep,
    ) -> None:
        update = _on_host if _MEMORY.device_of(parameters[0]) == "cpu" else _with_ops
        with private.no_grad(), np.errstate(all="ignore"):
            for parameter, grad, first, second in zip(parameters, grads, exp_avgs, exp_avg_sqs):
                update(parameter, grad, first, second, step)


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


def _factors(step: AdamWStep) -> tuple[float, float, float]:
    """(decay, size, eps) with the bias corrections folded in: p = decay * p - size * m / (sqrt(v) + eps)."""
    correction = math.sqrt(1 - step.beta2**step.step)
    return 1 - step.lr * step.weight_decay, step.lr * correction / (1 - step.beta1**step.step), step.eps * correction


def _on_host(parameter: Tensor, grad: Tensor, first: Tensor, second: Tensor, step: AdamWStep) -> None:
    decay, size, eps = _factors(step)
    grad = _MEMORY.contiguous(grad) if _MEMORY.device_of(grad) == "cpu" else _MEMORY.copy(grad, "cpu")
    arrays = [_MEMORY.host_array(tensor) for tensor in (parameter, grad, first, second)]
    for start in range(0, arrays[0].size, _BLOCK):
        stored, g, m, v = (array[start : start + _BLOCK] for array in arrays)
        p, g = stored.astype(m.dtype, copy=False), g.astype(m.dtype, copy=False)
        work = g - m
        work *= 1 - step.beta1
        m += work
        np.multiply(g, g, out=work)
        work *= 1 - step.beta2
        v *= step.beta2
        v += work
        np.sqrt(v, out=work)
        work += eps
        np.divide(m, work, out=work)
        work *= size
        p *= decay
        p -= work
        if p is not stored:
            stored[:] = p


def _with_ops(parameter: Tensor, grad: Tensor, first: Tensor, second: Tensor, step: AdamWStep) -> None:
    decay, size, eps = _factors(step)
    grad = ops.cast(grad, first.dtype)
    m = first + (grad - first) * (1 - step.beta1)
    v = second * step.beta2 + mint.square(grad) * (1 - step.beta2)
    _MEMORY.write(parameter, ops.cast(_MEMORY.alias(parameter), first.dtype) * decay - m / (mint.sqrt(v) + eps) * size)
    _MEMORY.write(first, m)
    _MEMORY.write(second, v)


class _Zeros:
    """Stands in for an op on no elements, where MindSpore's kernels fail or leave gradients uninitialised."""

    def __init__(self, shape: Shape, inputs: Sequence[Tensor]) -> None:
        self._shape, self._device = shape, _MEMORY.device_of(inputs[0])
        self._inputs = [(tensor.shape, _MEMORY.dtype_name(tensor)) for tensor in inputs]

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [_MEMORY.zeros(self._shape, self._inputs[0][1], self._device)]

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        return [_MEMORY.zeros(shape, dtype, self._device) for shape, dtype in self._inputs]


def zeros_from(shape: Shape, *inputs: Tensor) -> Tensor:
    """Zeros in the first input's dtype. Backward reaches every input, since a collective behind one must still run."""
    return _AUTOGRAD.apply(_Zeros(tuple(shape), inputs), inputs)[0]
