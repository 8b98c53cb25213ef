"""Attention on torch."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from hyper_parallel.platform.common.attention import BlockAttention, Kernel
from hyper_parallel.platform.torch.attention_kernels import HALVES, fused_kernels, with_heads
from hyper_parallel.platform.torch.memory import TorchMemory


class TorchAttentionOps(BlockAttention):
    _block_memory = TorchMemory()

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        if query.is_cpu or not query.numel() or (mask is None and _suits_flash(query, key, value, causal)):
            return _attention(query, key, value, mask, causal, scale)
        # That leaves the memory-efficient kernel, and torch stores all the scores of what that one does not take.
        scale, width = query.shape[3] ** -0.5 if scale is None else scale, value.shape[3]
        query, key, value = (with_heads(_padded(tensor), query.shape[1]) for tensor in (query, key, value))
        output = _attention(query, key, value, mask, causal, scale)
        return output if output.shape[3] == width else output[..., :width]

    def _fused_kernels(self, query: Tensor, value: Tensor) -> Sequence[Kernel[Tensor]]:
        return fused_kernels(query, value)

    def _any_key(self, mask: Tensor) -> Tensor:
        return mask.any(-1, keepdim=True)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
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
    output = functional.scaled_dot_product_attention(query, key, value, mask | blind, scale=scale, enable_gqa=grouped)
    return output.masked_fill(blind, 0)


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> bool:
    if query.is_cuda:
        return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, causal, True))
    return query.dtype in HALVES


def _padded(tensor: Tensor) -> Tensor:
    """To a head size of whole 16 bytes, in any dtype that autocast may choose."""
    extra = -tensor.shape[3] % 8
    return functional.pad(tensor, (0, extra)) if extra else tensor
