"""Decides which calls the C library takes. It trusts its arguments, so every shape is checked here.

Whatever does not fit, wrong or merely unusual, goes to the portable op.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hyper_parallel.custom_ops import kernels
from hyper_parallel.custom_ops.library import Library
from hyper_parallel.custom_ops.registry import Registry
from hyper_parallel.platform import Platform, Tensor
from hyper_parallel.platform.api.ops import AdamWStep

OPS = ("adamw", "attention", "cross_entropy", "linear", "rms_norm", "rotary", "swiglu")
# Multiplications. The kernels use one thread, and a larger product gains more from the framework's several.
LARGEST_PRODUCT = 1 << 28


class CpuOps:
    def __init__(self, platform: Platform, library: Library) -> None:
        self._platform, self._host = platform, kernels.Host(platform, library)
        self._is_plain = platform.memory.is_plain

    def add(self, registry: Registry) -> None:
        for op in OPS:
            registry.add(op, getattr(self, op))

    def linear(self, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> object:
        inputs = (tensor, weight) if bias is None else (tensor, weight, bias)
        if not self._is_plain(inputs, "float32"):
            return NotImplemented
        shape, matrix = tensor.shape, weight.shape
        if len(matrix) != 2 or shape[-1:] != matrix[1:] or (bias is not None and bias.shape != matrix[:1]):
            return NotImplemented
        if math.prod(shape) * matrix[0] > LARGEST_PRODUCT:
            return NotImplemented
        return self._apply(kernels.Linear(self._host), inputs)

    def rms_norm(self, tensor: Tensor, weight: Tensor, eps: float) -> object:
        if not self._is_plain((tensor, weight), "float32") or weight.ndim != 1 or tensor.shape[-1:] != weight.shape:
            return NotImplemented
        return self._apply(kernels.RMSNorm(self._host, eps), (tensor, weight))

    def swiglu(self, gate: Tensor, up: Tensor) -> object:
        if not self._is_plain((gate, up), "float32") or gate.shape != up.shape:
            return NotImplemented
        return self._apply(kernels.SwiGLU(self._host), (gate, up))

    def rotary(self, tensor: Tensor, cos: Tensor, sin: Tensor) -> object:
        if not self._is_plain((tensor, cos, sin), "float32"):
            return NotImplemented
        shape, table = tensor.shape, cos.shape
        if len(shape) != 4 or shape[3] % 2 or sin.shape != table:
            return NotImplemented
        if table not in ((1, 1, *shape[2:]), (shape[0], 1, *shape[2:])):
            return NotImplemented
        if self._platform.autograd.requires_grad(cos) or self._platform.autograd.requires_grad(sin):
            return NotImplemented
        return self._apply(kernels.Rotary(self._host), (tensor, cos, sin))

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
    ) -> object:
        inputs = [query, key, value]
        if not self._is_plain(inputs, "float32"):
            return NotImplemented
        q, k, v = query.shape, key.shape, value.shape
        if not len(q) == len(k) == len(v) == 4 or k[:3] != v[:3] or (q[0], q[3]) != (k[0], k[3]) or q[1] % k[1]:
            return NotImplemented
        if k[2] >= 1 << 31:
            return NotImplemented
        if mask is not None:
            if not self._is_plain((mask,), "bool") or mask.ndim > 4:
                return NotImplemented
            if any(size not in (1, full) for size, full in zip(mask.shape[::-1], (*q[:3], k[2])[::-1])):
                return NotImplemented
            inputs.append(mask)
        return self._apply(kernels.Attention(self._host, causal, q[3] ** -0.5 if scale is None else scale), inputs)

    def cross_entropy(self, logits: Tensor, labels: Tensor, ignore_index: int = -100) -> object:
        if not (self._is_plain((logits,), "float32") and self._is_plain((labels,), "int64")):
            return NotImplemented
        if not logits.ndim or math.prod(logits.shape[:-1]) != math.prod(labels.shape):
            return NotImplemented
        return self._apply(kernels.CrossEntropy(self._host, ignore_index), (logits, labels))

    def adamw(
        self,
        parameters: Sequence[Tensor],
        grads: Sequence[Tensor],
        exp_avgs: Sequence[Tensor],
        exp_avg_sqs: Sequence[Tensor],
        step: AdamWStep,
    ) -> object:
        written = [*parameters, *exp_avgs, *exp_avg_sqs]
        if not self._is_plain([*written, *grads], "float32"):
            return NotImplemented
        rows = list(zip(parameters, grads, exp_avgs, exp_avg_sqs))
        if not all(map(self._platform.memory.is_contiguous, written)):
            return NotImplemented
        if not all(p.shape == grad.shape == first.shape == second.shape for p, grad, first, second in rows):
            return NotImplemented
        for row in rows:
            kernels.adamw(self._host, *row, step)
        self._platform.memory.mark_changed(parameters)
        return None

    def _apply(self, kernel: kernels.Kernel, inputs: Sequence[Tensor]) -> Tensor:
        return self._platform.autograd.apply(kernel, inputs)[0]
