"""Joins the parts of an `AttentionMask` that the ranks hold."""

from __future__ import annotations

from dataclasses import replace

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.nn import AttentionMask
from hyper_parallel.platform import Group, Tensor, memory, ops
from hyper_parallel.platform.common import collectives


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

    ids, padding = whole("document_ids", mask.document_ids), whole("padding", mask.padding)
    return replace(mask, document_ids=ids, padding=padding, unrouted=None)
