"""The rules of an `AttentionMask`, applied to any set of queries and any set of keys."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.nn import AttentionMask
from hyper_parallel.platform import Group, Tensor, memory, ops
from hyper_parallel.platform.common import collectives
from hyper_parallel.transport.arrays import Array


def whole_mask(mask: AttentionMask, group: Group, held: Arrangement, label: str) -> AttentionMask:
    """The mask of the whole sequence, from that of this rank's tokens."""
    length = len(held.slots[group.index])

    def whole(name: str, part: Tensor | None) -> Tensor | None:
        if part is None:
            return None
        if part.shape[-1] != length:
            raise ValueError(
                f"The mask of {label} has {name} of shape {tuple(part.shape)}, but this rank holds {length} tokens. "
                "Cut it with shard_sequence, as the tokens were cut."
            )
        rows = ops.cast(part.reshape((-1, length)), "int64")
        joined = collectives.all_gather(rows, group, 1, held.slots, f"gathering the {name} of {label}")
        return ops.cast(held.in_position_order(joined, 1), memory.dtype_name(part))

    return replace(mask, document_ids=whole("document_ids", mask.document_ids), padding=whole("padding", mask.padding))


def is_out_of_reach(mask: AttentionMask, queries: range, keys: range) -> bool:
    """Whether positions alone hide all these keys from all these queries."""
    if mask.causal and keys[0] > queries[-1]:
        return True
    return mask.window is not None and max(queries[0] - keys[-1], keys[0] - queries[-1]) >= mask.window


def visible(mask: AttentionMask, queries: Array, keys: Array, device: str) -> Tensor | None:
    """[batch or 1, 1, queries or 1, keys], True where a query may look; None if all may. The arrays are positions."""
    causal = mask.causal and keys.max() > queries.min()
    windowed = mask.window is not None and max(queries.max() - keys.min(), keys.max() - queries.min()) >= mask.window
    if not (causal or windowed or mask.document_ids is not None or mask.padding is not None):
        return None
    asking, asked = memory.from_numpy(queries, device), memory.from_numpy(keys, device)
    down, across = (-1, 1, len(queries), 1), (-1, 1, 1, len(keys))
    rows, columns, rules = asking.reshape(down), asked.reshape(across), []
    if causal:
        rules.append(columns <= rows)
    if windowed:
        rules += [rows - mask.window < columns, columns - mask.window < rows]
    if (ids := mask.document_ids) is not None:
        own, theirs = ops.index_select(ids, 1, asking), ops.index_select(ids, 1, asked)
        rules.append(ops.equal(own.reshape(down), theirs.reshape(across)))
    if mask.padding is not None:
        rules.append(~ops.index_select(mask.padding, 1, asked).reshape(across))
    return functools.reduce(operator.and_, rules)
