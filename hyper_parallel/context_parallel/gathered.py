"""Each rank keeps its queries and gathers all keys and values."""

from __future__ import annotations

from hyper_parallel.context_parallel.masks import visible
from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.dtensor.redistribute import gathering_for_split_use
from hyper_parallel.nn import AttentionMask
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Group, Tensor


def gathered_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scale: float, group: Group, held: Arrangement
) -> Tensor:
    ops, memory = get_platform().ops, get_platform().memory
    gather = gathering_for_split_use(group, 2, held.slots, "gathering keys and values")
    # They stay in the order of the ranks: the mask goes by their positions.
    key, value = ops.split(gather(ops.cat([key, value], 3)), [key.shape[3], value.shape[3]], 3)
    seen = visible(mask, held.positions(group.index), held.order, memory.device_of(query))
    return ops.attention(query, key, value, seen, scale=scale)
