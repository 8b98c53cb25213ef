"""Attention on MindSpore."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import mindspore
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.api.ops_attention import CAUSAL, OPEN, UNSEEN, Band
from hyper_parallel.platform.common.attention import (
    ASCEND_MASK_SIDE,
    Block,
    BlockAttention,
    Kernel,
    ascend_sparsity,
    band_mask,
    rounded_up,
)
from hyper_parallel.platform.mindspore import ops_host, private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.ops_basic import (
    HALVES,
    batched_matmul,
    cast_like,
    on_npu,
    softmax,
    widened,
    zeros_from,
)

_MEMORY = MindSporeMemory()
_WIDEST_FLASH_HEAD = 512


class MindSporeAttentionOps(BlockAttention):
    _block_memory = _MEMORY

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
        if causal and mask is None and ops_host.takes(query, key, value):
            return _composed_attention(query, key, value, ops_host.causal_bias(query.shape[2], key.shape[2]), scale)
        visible, is_fused = mask, bool(self._fused_kernels(query, value))
        if causal and not (is_fused and mask is None):
            triangle = _band_mask(CAUSAL, query.shape[2], key.shape[2], _MEMORY.device_of(query))
            visible = triangle if mask is None else mint.logical_and(mask, triangle)
        if is_fused:
            width = rounded_up(max(query.shape[3], value.shape[3]), _Flash.alignment)
            first, second, third = (self._with_width(tensor, width) for tensor in (query, key, value))
            block = Block(first, second, third, scale, visible, CAUSAL if causal else OPEN)
            output: Tensor = self._with_width(_flash_attention(block), value.shape[3])
        else:
            output = _composed_attention(query, key, value, None if visible is None else _bias(visible, query), scale)
        if mask is None or visible is None:
            return output
        return output * cast_like(self._any_key(visible), output)

    def _fused_kernels(self, query: Tensor, value: Tensor) -> Sequence[Kernel[Tensor]]:
        fits = on_npu(query) and query.dtype in HALVES and max(query.shape[3], value.shape[3]) <= _WIDEST_FLASH_HEAD
        return [_Flash()] if fits else []

    def _any_key(self, mask: Tensor) -> Tensor:
        return mint.any(mask, -1, True)


def _bias(visible: Tensor, query: Tensor) -> Tensor:
    return mint.logical_not(visible).to(mindspore.float32 if query.dtype in HALVES else query.dtype) * UNSEEN


def _composed_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    batch, heads, length, width = query.shape
    # The query heads that share a key head become one long run of queries, so keys are never repeated.
    runs = (query * scale).reshape((batch, key.shape[1], -1, width))
    scores = widened(batched_matmul(runs, key, transpose_right=True))
    if bias is not None:
        scores = (scores.reshape((batch, heads, length, -1)) + bias).reshape(scores.shape)
    return batched_matmul(cast_like(softmax(scores, -1), value), value).reshape((batch, heads, length, -1))


def _flash_attention(block: Block[Tensor]) -> Tensor:
    hidden, options = _flash_options(block)
    return ops.flash_attention_score(*block[:3], attn_mask=hidden, scalar_value=block.scale, **options)


class _Flash(Kernel[Tensor]):
    """Its statistics are each query's largest score and its sum of weights relative to that, both eight times over."""

    kind = "banded"
    alignment = 16

    def forward(self, block: Block[Tensor]) -> tuple[Tensor, Tensor]:
        hidden, options = _flash_options(block)
        kernel = private.FlashAttentionScore(scale_value=block.scale, **options)
        peak, total, _, output = kernel(*block[:3], attn_mask=hidden)
        return output, mint.narrow(peak, 3, 0, 1) + mint.log(mint.narrow(total, 3, 0, 1))

    def backward(self, block: Block[Tensor], grad: Tensor, output: Tensor, logsumexp: Tensor) -> Sequence[Tensor]:
        hidden, options = _flash_options(block)
        kernel = private.FlashAttentionScoreGrad(scale_value=block.scale, **options)
        zeros = _MEMORY.zeros((*logsumexp.shape[:3], 8), "float32", _MEMORY.device_of(logsumexp))
        grads: Sequence[Tensor] = kernel(
            *block[:3],
            grad,
            atten_mask=hidden,
            softmax_max=zeros + logsumexp,
            softmax_sum=zeros + 1,
            attention_in=output,
        )
        return grads[:3]


def _flash_options(block: Block[Tensor]) -> tuple[Tensor | None, dict[str, Any]]:
    """The mask, which is True where a query may not look, and the settings. Backward has other defaults."""
    (batch, heads, queries, _), keys, mask = block.query.shape, block.key.shape[2], block.mask
    mode, before, after = ascend_sparsity(block.band if mask is None else OPEN, queries, keys)
    hidden = _band_mask(Band(low=1), *[ASCEND_MASK_SIDE] * 2, _MEMORY.device_of(block.query)) if mode else None
    if mask is not None:
        leading = (1, 1, 1, 1, *mask.shape)[-4:-2]
        shape = (*((1, 1) if leading == (1, 1) else (batch, leading[1])), queries, keys)
        hidden = ops.broadcast_to(mint.logical_not(mask), shape)
    sparsity = {"sparse_mode": mode, "pre_tokens": before, "next_tokens": after}
    return hidden, {"head_num": heads, "input_layout": "BNSD", "inner_precise": 0, **sparsity}


@functools.lru_cache(maxsize=4)
def _band_mask(band: Band, queries: int, keys: int, device: str) -> Tensor:
    return _MEMORY.alias(band_mask(_MEMORY, band, queries, keys, device))
