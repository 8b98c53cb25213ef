"""The ops that have fused kernels on Ascend. Elsewhere they are composed of simpler ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import mindspore
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.api.ops import AdamWStep
from hyper_parallel.platform.mindspore import ops_host, private
from hyper_parallel.platform.mindspore.cpu_runtime import kernel_threads
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.ops_basic import (
    cast_like,
    on_npu,
    select_rows,
    widened,
    zeros_from,
)

_MEMORY = MindSporeMemory()
_BLOCK = 1 << 15  # elements: a dozen passes over this many stay in the cache


class MindSporeLayerOps:
    @property
    def slow_on_host(self) -> tuple[str, ...]:
        fused = "adamw", "attention", "cross_entropy", "linear", "rms_norm", "rotary", "swiglu"
        moves = "cat", "embedding", "index_select", "split"
        return *fused, *moves, *(["matmul"] if kernel_threads() == 1 else [])

    def linear(self, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if ops_host.takes(tensor, weight) and tensor.ndim and weight.ndim == 2 and _fits_bias(bias, weight):
            return ops_host.linear(tensor, weight, bias)
        if tensor.size and weight.size:
            return ops.dense(tensor, weight, bias)
        zeros = zeros_from((*tensor.shape[:-1], weight.shape[0]), tensor, weight)
        return zeros if bias is None else zeros + bias

    def embedding(self, ids: Tensor, weight: Tensor) -> Tensor:
        return select_rows(weight, 0, ids)

    def rms_norm(self, tensor: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not tensor.size:
            return zeros_from(tensor.shape, tensor, weight)
        if on_npu(tensor):
            return ops.rms_norm(tensor, weight, eps)[0]
        if ops_host.takes(tensor, weight) and weight.ndim == 1 and tensor.shape[-1:] == weight.shape:
            return ops_host.rms_norm(tensor, weight, eps)
        wide = widened(tensor)
        return cast_like(wide * mint.rsqrt(ops.mean(mint.square(wide), -1, True) + eps), tensor) * weight

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if on_npu(gate):
            return ops.swiglu(ops.cat((gate, up), -1), -1)
        return ops.silu(gate) * up

    def rotary(self, tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if not tensor.size:
            return zeros_from(tensor.shape, tensor)
        if on_npu(tensor) and _fits_rotary_kernel(tensor, cos):
            rotated: Tensor = private.rotary(tensor, cos, sin, 0)
            return rotated
        if ops_host.takes(tensor, cos, sin) and tensor.ndim == 4 and tensor.shape[3] % 2 == 0:
            return ops_host.rotary(tensor, cos, sin)
        half = tensor.shape[-1] // 2
        first, second = mint.narrow(tensor, -1, 0, half), mint.narrow(tensor, -1, half, half)
        return tensor * cos + ops.cat((-second, first), -1) * sin

    def cross_entropy(self, logits: Tensor, labels: Tensor, ignore_index: int = -100) -> Tensor:
        logits = logits if logits.dtype == mindspore.float32 else logits.to(mindspore.float32)
        if not labels.size:
            return zeros_from((), logits)
        rows, labels = logits.reshape((-1, logits.shape[-1])), labels.reshape((-1, 1))
        counted = labels != ignore_index
        picked = mint.gather(ops.log_softmax(rows, -1), 1, labels * cast_like(counted, labels))
        return -mint.sum(ops.select(counted, picked, ops.zeros_like(picked)))

    def adamw(
        self,
        parameters: Sequence[Tensor],
        grads: Sequence[Tensor],
        exp_avgs: Sequence[Tensor],
        exp_avg_sqs: Sequence[Tensor],
        step: AdamWStep,
    ) -> None:
        rows = zip(parameters, grads, exp_avgs, exp_avg_sqs)
        with private.no_grad(), np.errstate(all="ignore"):
            if _MEMORY.device_of(parameters[0]) == "cpu":
                for row in rows:
                    _on_host(*row, step)
                return
            taken = mint.full((1,), step.step - 1, dtype=mindspore.float32)  # the kernel counts this step itself
            for parameter, grad, first, second in rows:
                if first.dtype == mindspore.float64:  # which the kernel lacks
                    _with_ops(parameter, grad, first, second, step)
                elif first.size:
                    _fused(parameter, grad, first, second, taken, step)


def _fits_bias(bias: Tensor | None, weight: Tensor) -> bool:
    return bias is None or (bias.shape == weight.shape[:1] and bias.dtype == weight.dtype)


def _fits_rotary_kernel(tensor: Tensor, cos: Tensor) -> bool:
    """The limits in its manual. Generating, with one position at a time, is outside them."""
    batch, heads, length, width = tensor.shape
    is_refused = batch * heads > 8 * length and width * tensor.itemsize % 32 == 0
    is_carried = tensor.dtype == cos.dtype and tensor.dtype != mindspore.float64
    return is_carried and width < 896 and max(batch, heads) < 1000 and not is_refused


def _fused(parameter: Tensor, grad: Tensor, first: Tensor, second: Tensor, taken: Tensor, step: AdamWStep) -> None:
    """The kernel takes tensors of one dtype, with one dim at least."""
    value, g, m, v = (
        cast_like(_MEMORY.contiguous(tensor), first).reshape((-1,)) for tensor in (parameter, grad, first, second)
    )
    settings = map(float, (step.lr, step.beta1, step.beta2, step.weight_decay, step.eps))
    private.adamw(value, m, v, v, g, taken, *settings)  # the second `v` is for AMSGrad, which is off
    if parameter.dtype != first.dtype:
        _MEMORY.write(parameter, value)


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
    grad = cast_like(grad, first)
    m = first + (grad - first) * (1 - step.beta1)
    v = second * step.beta2 + mint.square(grad) * (1 - step.beta2)
    _MEMORY.write(parameter, cast_like(_MEMORY.alias(parameter), first) * decay - m / (mint.sqrt(v) + eps) * size)
    _MEMORY.write(first, m)
    _MEMORY.write(second, v)
