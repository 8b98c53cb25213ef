"""Attention on torch."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional


class TorchAttentionOps:
    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        grouped = query.shape[1] != key.shape[1]
        if mask is None:
            return functional.scaled_dot_product_attention(
                query, key, value, is_causal=causal, scale=scale, enable_gqa=grouped
            )
        lengths = query.shape[2], key.shape[2]
        mask = mask & mask.new_ones(lengths).tril() if causal else mask.expand(*mask.shape[:-2], *lengths)
        # What a query that sees nothing gives differs between kernels, so no kernel meets one.
        blind = ~mask.any(-1, keepdim=True)
        output = functional.scaled_dot_product_attention(
            query, key, value, mask | blind, scale=scale, enable_gqa=grouped
        )
        return output.masked_fill(blind, 0)
