"""Decides which calls the C library takes. It trusts its arguments, so every shape is checked here.

Whatever does not fit, wrong or merely unusual, goes to the portable op.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hyper_parallel.custom_ops import kernels, moves
from hyper_parallel.custom_ops.library import Library
from hyper_parallel.custom_ops.registry import Registry
from hyper_parallel.platform import Platform, Tensor
from hyper_parallel.platform.api.ops import AdamWStep

OPS = (
    *("adamw", "attention", "cat", "cross_entropy", "embedding", "index_select", "linear", "matmul", "rms_norm"),
    *("rotary", "split", "swiglu"),
)
# Multiplications. The kernels use one thread, and a larger product gains more from the framework's several,
# unless it has only one itself. A backend says so by naming `matmul` among its slow ops.
LARGEST_PRODUCT = 1 << 28


class CpuOps:
    def __init__(self, platform: Platform, library: Library) -> None:
        self._platform, self._host = platform, kernels.Host(platform, library)
        self._is_plain = platform.memory.is_plain
        self._largest_product = math.inf if "matmul" in platform.ops.slow_on_host else LARGEST_PRODUCT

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
        if math.prod(shape) * matrix[0] > self._largest_product:
            return NotImplemented
        return self._apply(kernels.Linear(self._host), inputs)

    def matmul(self, left: Tensor, right: Tensor, transpose_right: bool = False) -> object:
        if not self._is_plain((left, right), "float32") or not left.ndim == right.ndim == 2:
            return NotImplemented
        terms, columns = right.shape[:: -1 if transpose_right else 1]
        if left.shape[1] != terms or math.prod(left.shape) * columns > self._largest_product:
            return NotImplemented
        return self._apply(kernels.Matmul(self._host, transpose_right), (left, right))

    def embedding(self, ids: Tensor, weight: Tensor) -> object:
        return self._rows(weight, ids) if weight.ndim == 2 else NotImplemented

    def index_select(self, tensor: Tensor, dim: int, indices: Tensor) -> object:
        return self._rows(tensor, indices) if indices.ndim == 1 and tensor.ndim and dim == 0 else NotImplemented

    def split(self, tensor: Tensor, sizes: Sequence[int], dim: int) -> object:
        if not self._is_plain((tensor,), "float32") or not -tensor.ndim <= dim < tensor.ndim:
            return NotImplemented
        autograd = self._platform.autograd
        if not (autograd.is_recording() and autograd.requires_grad(tensor)):  # views then cost nothing
            return NotImplemented
        if sum(sizes) != tensor.shape[dim] or min(sizes) < 1:
            return NotImplemented
        return autograd.apply(moves.Split(self._host, sizes, dim), (tensor,))

    def cat(self, tensors: Sequence[Tensor], dim: int) -> object:
        if not self._is_plain(tensors, "float32") or not tensors or not -tensors[0].ndim <= dim < tensors[0].ndim:
            return NotImplemented
        dim %= tensors[0].ndim
        if len({(tensor.ndim, *tensor.shape[:dim], *tensor.shape[dim + 1 :]) for tensor in tensors}) > 1:
            return NotImplemented
        if not all(map(self._host.is_token_major, tensors)):
            return self._apply(moves.Cat(self._host, dim), tensors)
        stored = [self._swapped(tensor) for tensor in tensors]
        return self._swapped(self._apply(moves.Cat(self._host, (0, 2, 1, 3)[dim]), stored))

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
        kernel = kernels.Attention(self._host, causal, q[3] ** -0.5 if scale is None else scale)
        return self._swapped(self._apply(kernel, inputs))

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

    def _rows(self, table: Tensor, indices: Tensor) -> object:
        if not (self._is_plain((table,), "float32") and self._is_plain((indices,), "int64")):
            return NotImplemented
        numbers = self._platform.memory.to_numpy(indices)
        if numbers.min() < 0 or numbers.max() >= table.shape[0]:
            return NotImplemented
        return self._apply(moves.Rows(self._host, numbers), (table,))

    def _swapped(self, tensor: Tensor) -> Tensor:
        """Outside the node, since torch forbids changing a view that was made inside one."""
        return self._platform.ops.transpose(tensor, 1, 2)

    def _apply(self, kernel: kernels.Kernel, inputs: Sequence[Tensor]) -> Tensor:
        return self._platform.autograd.apply(kernel, inputs)[0]
