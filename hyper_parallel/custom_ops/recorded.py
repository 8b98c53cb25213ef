"""Each kernel's backward once more, in the framework's ops.

It serves where raw memory will not do: when backward is itself recorded, for a second derivative, or is batched or
traced. Each function takes the kernel, the incoming gradient and what the kernel saved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hyper_parallel.platform import Tensor, autograd, memory, ops

Gradients = Sequence[Tensor | None]


def is_needed(kernel: object, grad: Tensor) -> bool:
    return autograd.is_recording() or (type(kernel).__name__ in FORMULAS and not memory.is_plain((grad,), "float32"))


def gradients(kernel: Any, grad: Tensor) -> Gradients:
    if (name := type(kernel).__name__) not in FORMULAS:
        raise RuntimeError(
            f"The {name} kernel has no second derivative. Call hyper_parallel.custom_ops.unload() first."
        )
    found: Sequence[Any] = FORMULAS[name](kernel, ops.cast(grad, "float32"), *kernel.saved)
    # MindSpore's own backward ops drop the second derivative of a gradient that is a view.
    return [each * 1 if is_wanted and each is not None else None for each, is_wanted in zip(found, kernel.needed)]


def _rows(tensor: Any) -> Any:
    return tensor.reshape((-1, tensor.shape[-1]))


def _outer(left: Tensor, right: Tensor) -> Any:
    return ops.matmul(ops.transpose(left, left.ndim - 2, left.ndim - 1), right)


def _linear(kernel: Any, grad: Any, x: Any, weight: Any) -> Gradients:
    rows = _rows(grad)
    return ops.matmul(rows, weight).reshape(x.shape), _outer(rows, _rows(x)), ops.sum(rows, 0)


def _matmul(kernel: Any, grad: Any, left: Any, right: Any) -> Gradients:
    of_right = _outer(grad, left) if kernel.transposed else _outer(left, grad)
    return ops.matmul(grad, right, not kernel.transposed), of_right


def _chosen_rows(kernel: Any, grad: Any) -> Gradients:
    table, indices = memory.zeros(kernel.shape, "float32", "cpu"), memory.from_numpy(kernel.indices.ravel(), "cpu")
    return [ops.index_add(table, indices, grad.reshape((-1, *kernel.shape[1:])))]


def _cat(kernel: Any, grad: Any) -> Gradients:
    return ops.split(grad, kernel.sizes, kernel.dim)


def _rms_norm(kernel: Any, grad: Any, x: Any, weight: Any) -> Gradients:
    square: Any = ops.mean(x * x, -1, True)
    factor = (square + kernel.eps) ** -0.5
    normed, scaled = x * factor, grad * weight
    return (scaled - normed * ops.mean(scaled * normed, -1, True)) * factor, ops.sum(_rows(grad * normed), 0)


def _swiglu(kernel: Any, grad: Any, gate: Any, up: Any) -> Gradients:
    opened: Any = ops.sigmoid(gate)
    return grad * up * opened * (1 + gate * (1 - opened)), grad * gate * opened


def _rotary(kernel: Any, grad: Any, cos: Any, sin: Any) -> Gradients:
    return ops.rotary(grad, cos, -sin), None, None


def _attention(kernel: Any, grad: Any, query: Any, key: Any, value: Any, mask: Any = None) -> Gradients:
    def by_key_head(tensor: Any) -> Any:
        return tensor.reshape((*key.shape[:2], -1, tensor.shape[3]))

    shape = (*query.shape[:3], key.shape[2])
    seen: Any = memory.from_numpy(np.tri(shape[2], shape[3], 0 if kernel.causal else shape[3], dtype=bool), "cpu")
    seen = seen if mask is None else seen & mask
    scores = ops.matmul(by_key_head(query), key, True).reshape(shape) * kernel.scale
    # A query that sees no key has no weights at all.
    weights = by_key_head(ops.where(seen, ops.softmax(ops.where(seen, scores, -1e30), -1), 0.0))
    grad = by_key_head(ops.transpose(grad, 1, 2))
    weighted = weights * ops.matmul(grad, value, True)
    of_scores = (weighted - weights * ops.sum(weighted, -1, True)) * kernel.scale
    of_query = ops.matmul(of_scores, key).reshape(query.shape)
    return of_query, _outer(of_scores, by_key_head(query)), _outer(weights, grad), None


def _cross_entropy(kernel: Any, grad: Any, logits: Any, labels: Any) -> Gradients:
    labels = labels.reshape((-1, 1))
    chosen = ops.cast(ops.equal(labels, memory.arange(0, logits.shape[-1], "cpu")), "float32")
    errors = ops.where(~ops.equal(labels, kernel.ignored), ops.softmax(_rows(logits), -1) - chosen, 0.0)
    return errors.reshape(logits.shape) * grad, None


def _by_token(routing: Any, rows: Any) -> Any:
    return ops.index_select(rows, 0, routing.inverse).reshape((routing.tokens, routing.top_k, routing.width))


def _permute(kernel: Any, grad: Any) -> Gradients:
    return (ops.sum(_by_token(kernel.routing, grad), 1),)


def _unpermute(kernel: Any, grad: Any, rows: Any, weights: Any) -> Gradients:
    routing, grad = kernel.routing, grad.reshape((-1, 1, grad.shape[1]))
    weighted = _rows(grad * weights.reshape((*weights.shape, 1)))
    return ops.index_select(weighted, 0, routing.order), ops.sum(_by_token(routing, rows) * grad, 2)


# By the name of the kernel's class.
FORMULAS: dict[str, Callable[..., Gradients]] = {
    "Linear": _linear,
    "Matmul": _matmul,
    "Rows": _chosen_rows,
    "Cat": _cat,
    "RMSNorm": _rms_norm,
    "SwiGLU": _swiglu,
    "Rotary": _rotary,
    "Attention": _attention,
    "CrossEntropy": _cross_entropy,
    "Permute": _permute,
    "Unpermute": _unpermute,
}
