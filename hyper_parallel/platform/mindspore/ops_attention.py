"""Attention on MindSpore."""

from __future__ import annotations

import functools

import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.ops_basic import (
    HALVES,
    batched_matmul,
    cast_like,
    on_npu,
    widened,
    zeros_from,
)

_MEMORY = MindSporeMemory()
_HIDDEN = -1e30  # added to a score; -inf would make NaN of a query that sees nothing


class MindSporeAttentionOps:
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
        attend = _flash_attention if on_npu(query) and query.dtype in HALVES else _composed_attention
        output = attend(query, key, value, visible, scale)
        if mask is None or visible is None:
            return output
        return output * cast_like(mint.any(visible, -1, True), output)


def _composed_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    batch, heads, length, width = query.shape
    # The query heads that share a key head become one long run of queries, so keys are never repeated.
    runs = (query * scale).reshape((batch, key.shape[1], -1, width))
    scores = widened(batched_matmul(runs, key, transpose_right=True))
    if visible is not None:
        bias = cast_like(mint.logical_not(visible), scores) * _HIDDEN
        scores = (scores.reshape((batch, heads, length, -1)) + bias).reshape(scores.shape)
    return batched_matmul(cast_like(ops.softmax(scores, -1), value), value).reshape((batch, heads, length, -1))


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
