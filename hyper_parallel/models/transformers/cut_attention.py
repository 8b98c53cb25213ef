"""Attention for a transformers model whose ranks each hold some of the tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.context_parallel.collective import gathered_attention, ulysses_attention
from hyper_parallel.context_parallel.ring import ring_attention
from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.dtensor.redistribute import gather_from_sequence_parallel_region
from hyper_parallel.errors import UsageError
from hyper_parallel.models.transformers.attention import Rules, length_of, own_attention
from hyper_parallel.nn import AttentionCore, AttentionMask
from hyper_parallel.platform import autograd
from hyper_parallel.platform.common.transfers import check_later

_CORE = AttentionCore()


@dataclass(frozen=True, eq=False)
class CutAttention:
    """Plain attention takes our kernels, in any mode. Soft caps, sinks, dropout and other masks take the model's own
    function, on this rank's queries and all keys."""

    mesh: DeviceMesh
    mode: str
    is_plain: bool

    def __call__(self, module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
        return autograd.uncompiled(self._attend, module, query, key, value, mask, options)

    def _attend(self, module: Any, query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]) -> Any:
        group, documents = self.mesh.get_group(), options.pop("packed_documents", None)
        held = Arrangement.of(length_of(mask) or 0, group.size, balanced=True)
        if not query.shape[2] == key.shape[2] == len(held.slots[group.index]):
            raise UsageError(
                f"A {type(module).__name__} has {query.shape[2]} queries and {key.shape[2]} keys, and context "
                "parallelism needs one of each for a token. Leave cp out for this model, or for this input."
            )
        if not (self.is_plain and is_band(mask)) or options.get("dropout"):
            gather = gather_from_sequence_parallel_region(group, 2, held.slots, "gathering keys and values")
            joined: Any = held.in_position_order(gather(torch.cat([key, value], 3)), 2)
            key, value = joined.split([key.shape[3], value.shape[3]], 3)
            return on_own_queries(module, query, key, value, mask, held.runs[group.index], documents, options)
        rules, scale = as_ours(mask, documents), options.get("scaling") or query.shape[3] ** -0.5
        if self.mode == "ulysses" and query.shape[1] % group.size == 0:
            query = query * (scale * query.shape[3] ** 0.5)
            output: Any = ulysses_attention(query, key, value, lambda *inputs: _CORE(*inputs, rules), group, held)
        else:
            attention = gathered_attention if self.mode == "gather" else ring_attention
            output = attention(query, key, value, rules, scale, group, held)
        return output.transpose(1, 2).contiguous()


def on_own_queries(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    runs: tuple[range, ...],
    documents: AttentionMask | None,
    options: dict[str, Any],
) -> Any:
    own, is_sdpa = own_attention(module)
    if isinstance(mask, Rules):
        mask = (mask if documents is None else _within(mask, documents, query.device)).rows(is_sdpa, runs)
    elif mask.shape[-2] > 1:
        mask = torch.cat([mask[..., run.start : run.stop, :] for run in runs], -2)
    return own(module, query, key, value, mask, **options)[0]


def _within(rules: Rules, documents: AttentionMask, device: torch.device) -> Rules:
    """The rules as each document would have them alone."""
    if "within" not in rules.made:
        rows = [[*row, rules.length - sum(row)] for row in documents.document_lengths or ()]
        lengths = [torch.tensor(row, device="cpu") for row in rows]
        starts = torch.stack([(row.cumsum(0) - row).repeat_interleave(row) for row in lengths]).to(device)
        sees = rules.arguments["mask_function"]

        def function(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
            start = starts[row, query]
            return (starts[row, key] == start) & sees(row, head, query - start, (key - start).clamp(min=0))

        rules.made["within"] = Rules(**rules.arguments | {"mask_function": function, "attention_mask": None})
    return rules.made["within"]  # type: ignore[no-any-return]


def is_band(mask: object) -> bool:
    """transformers uses vmap for any rule that is not one of its usual ones."""
    return isinstance(mask, Rules) and not mask.arguments.get("use_vmap")


def as_ours(rules: Rules, documents: AttentionMask | None = None) -> AttentionMask:
    """A causal mask with a window, padding and documents. A document starts where a token does not see the last."""
    given = rules.arguments
    if documents is not None:
        return replace(documents, window=given.get("local_size"), unrouted=None)
    if "ours" not in rules.made:
        real, ids = given.get("attention_mask"), None
        if not given.get("allow_is_causal_skip") or given.get("local_size"):
            rows = torch.arange(given["batch_size"], device=given["device"]).unsqueeze(1)
            later = torch.arange(1, rules.length, device=given["device"]).expand(len(rows), -1)
            sees_last, sees_next = (
                given["mask_function"](rows, rows * 0, *pair) for pair in ((later, later - 1), (later - 1, later))
            )
            ids = torch.nn.functional.pad((~sees_last).cumsum(1), (1, 0))
            check_later(_refuse_looking_ahead, [sees_next.any().reshape(1)])
        rules.made["ours"] = AttentionMask(True, given.get("local_size"), ids, None if real is None else ~real)
    return rules.made["ours"]  # type: ignore[no-any-return]


def _refuse_looking_ahead(found: Any) -> None:
    if found.any():
        raise UsageError(
            "In this batch some tokens, such as those of an image, see later ones. Context parallelism had been set "
            "up for a causal mask. Leave cp out for such inputs."
        )
