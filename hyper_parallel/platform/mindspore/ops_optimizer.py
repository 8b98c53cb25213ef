"""Parameter updates on MindSpore."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.api.ops_optimizer import AdamWStep
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory

_MEMORY = MindSporeMemory()
_BLOCK = 1 << 15  # elements: a dozen passes over this many stay in the cache


class MindSporeOptimizerOps:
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
