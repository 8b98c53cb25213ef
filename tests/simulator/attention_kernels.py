"""The device's attention kernels."""

import torch

from tests.simulator.journal import warn
from tests.simulator.kernels import composite


def register(flavour):
    composite("aten::scaled_dot_product_attention")(_attention)


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if enable_gqa and q.shape[1] != k.shape[1] and (attn_mask is not None or q.dtype == torch.float32):
        warn(f"grouped-query attention {'in float32' if attn_mask is None else 'with a mask'}: no flash kernel on CUDA")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill_(~attn_mask, -torch.inf)
    if q.shape[-1] != v.shape[-1] or not (q.numel() and k.numel()):  # the CPU's flash kernel takes neither
        math = torch.ops.aten._scaled_dot_product_attention_math
        return math(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return flash(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]
