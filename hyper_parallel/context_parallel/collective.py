"""The two modes that take one collective each way.

Ulysses trades each rank's tokens of all heads for all tokens of some heads. In the other, each rank keeps its queries
and gathers all keys and values.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.dtensor.placements import Shard
from hyper_parallel.dtensor.redistribute import gather_from_sequence_parallel_region, redistribute_along
from hyper_parallel.nn import AttentionMask
from hyper_parallel.nn.attention_blocks import blockwise_attention, in_one_dtype, plan_for
from hyper_parallel.nn.attention_mask import visible
from hyper_parallel.platform import Group, Tensor, memory, ops
from hyper_parallel.platform.common.collectives import chunk_ranges

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_HEADS, _TOKENS = Shard(1), Shard(2)


def check_heads(heads: int, size: int, label: str) -> None:
    if heads % size:
        raise ValueError(
            f"The {heads} query heads that each rank has in {label} do not divide among {size} context-parallel ranks. "
            "Use mode 'ring' or 'gather', which take any number."
        )


def ulysses_attention(
    query: Tensor, key: Tensor, value: Tensor, attend: Attend, group: Group, held: Arrangement
) -> Tensor:

    def by_heads(tensor: Tensor) -> Tensor:
        batch, heads, *rest = tensor.shape
        if heads % group.size:  # repeat each key head just often enough
            copies = [tensor.reshape((batch, heads, 1, *rest))] * (group.size // math.gcd(heads, group.size))
            tensor = ops.cat(copies, 2).reshape((batch, heads * len(copies), *rest))
        runs = chunk_ranges(tensor.shape[1], group.size)
        return held.in_position_order(
            redistribute_along(group, _TOKENS, _HEADS, held.slots, runs, "trading tokens for heads")(tensor), 2
        )

    runs = chunk_ranges(query.shape[1], group.size)
    key, value = ops.split(by_heads(ops.cat([key, value], 3)), [key.shape[3], value.shape[3]], 3)
    output = held.in_rank_order(attend(by_heads(query), key, value), 2)
    return redistribute_along(group, _HEADS, _TOKENS, runs, held.slots, "trading heads for tokens")(output)


def gathered_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scale: float, group: Group, held: Arrangement
) -> Tensor:
    gather = gather_from_sequence_parallel_region(group, 2, held.slots, "gathering keys and values")
    (query, key, value), runs = in_one_dtype(query, key, value), held.runs[group.index]
    joined, widths = gather(ops.cat([key, value], 3)), [key.shape[3], value.shape[3]]
    plan = plan_for(mask, held.length, runs, query, value)
    if plan.beats_a_dense_mask:
        key, value = ops.split(held.in_position_order(joined, 2), widths, 3)
        return blockwise_attention(query, key, value, plan, scale)
    # The keys stay in the order of the ranks: the mask goes by their positions.
    key, value = ops.split(joined, widths, 3)
    seen = visible(mask, held.length, runs, [run for own in held.runs for run in own], memory.device_of(query))
    return ops.attention(query, key, value, seen, scale=scale)
