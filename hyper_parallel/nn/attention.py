"""The part of attention that mixes positions, as a module of its own so that context parallel can replace it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from hyper_parallel.nn.attention_blocks import blockwise_attention, in_one_dtype, plan_for
from hyper_parallel.nn.attention_mask import AttentionMask, documents_of, has_tensors, has_window, joined_along
from hyper_parallel.nn.layer import Layer
from hyper_parallel.platform import Tensor, autograd, memory, ops

__all__ = ["AttentionCore", "AttentionMask"]


class AttentionCore(Layer):
    """Attention on [batch, heads, seq, head_dim], with as many key heads or fewer. It is causal by default.

    The values may have a width of their own.
    """

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask | None = None) -> Tensor:
        return _attend(query, key, value, mask or AttentionMask())


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
    length, device = key.shape[2], memory.device_of(query)
    if mask.document_lengths is not None:
        attend = partial(_attend, mask=replace(mask, document_lengths=None))
        return autograd.uncompiled(by_documents, attend, query, key, value, mask)
    has_rules = has_tensors(mask) or has_window(mask, length)
    if has_rules and device != "cpu" and query.shape[2] == length and 0 not in query.shape:
        output = autograd.uncompiled(_by_blocks, query, key, value, mask)
        if output is not None:
            return output
    dense, width = mask.dense(length, device) if has_rules else None, value.shape[3]
    if width >= key.shape[3]:
        return ops.attention(query, key, value, dense, mask.causal)
    # The flash kernels take one width. Without them, all the scores may be kept.
    padded = ops.pad(value, 3, 0, key.shape[3] - width)
    return ops.narrow(ops.attention(query, key, padded, dense, mask.causal), 3, 0, width)


def by_documents(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, dim: int = 2
) -> Tensor:
    """Attends within each document alone, so a kernel needs no mask. `dim` is that of the tokens in the result."""
    documents, rows = documents_of(mask, query.shape[2], query.shape[0]), []
    for runs, *inputs in zip(documents, *(_split(tensor, [1] * len(documents), 0) for tensor in (query, key, value))):
        parts = (_split(tensor, list(map(len, runs)), 2) for tensor in inputs)
        rows.append(joined_along(list(map(attend, *parts)), dim))
    return joined_along(rows, 0)


def _split(tensor: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    return [tensor] if len(sizes) == 1 else ops.split(tensor, sizes, dim)


def _by_blocks(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor | None:
    """None where a dense mask does better."""
    (query, key, value), length = in_one_dtype(query, key, value), key.shape[2]
    plan = plan_for(mask, length, [range(length)], query, value)
    return blockwise_attention(query, key, value, plan, query.shape[3] ** -0.5) if plan.beats_a_dense_mask else None
