"""The part of attention that mixes positions, as a module of its own so that context parallel can replace it."""

from __future__ import annotations

from hyper_parallel.nn.attention_blocks import blockwise_attention, in_one_dtype, plan_for
from hyper_parallel.nn.attention_mask import AttentionMask, has_tensors, has_window
from hyper_parallel.nn.layer import Layer
from hyper_parallel.platform import Tensor, autograd, memory, ops

__all__ = ["AttentionCore", "AttentionMask"]


class AttentionCore(Layer):
    """Attention on [batch, heads, seq, head_dim], with as many key heads or fewer. It is causal by default."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask | None = None) -> Tensor:
        mask, length, device = mask or AttentionMask(), key.shape[2], memory.device_of(query)
        has_rules = has_tensors(mask) or has_window(mask, length)
        if has_rules and device != "cpu" and query.shape[2] == length and 0 not in query.shape:
            output = autograd.uncompiled(_by_blocks, query, key, value, mask)
            if output is not None:
                return output
        return ops.attention(query, key, value, mask.dense(length, device) if has_rules else None, mask.causal)


def _by_blocks(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor | None:
    """None where a dense mask does better."""
    (query, key, value), length = in_one_dtype(query, key, value), key.shape[2]
    plan = plan_for(mask, length, [range(length)], query, value)
    return blockwise_attention(query, key, value, plan, query.shape[3] ** -0.5) if plan.beats_a_dense_mask else None
