"""The attention kernels of torch's devices that also give their log-sum-exp."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from hyper_parallel.platform.api.ops_attention import CAUSAL, OPEN
from hyper_parallel.platform.common.attention import ASCEND_MASK_SIDE, Block, Kernel, ascend_sparsity, reach, rounded_up
from hyper_parallel.platform.torch import private

HALVES = (torch.float16, torch.bfloat16)
_WIDEST_ASCEND_HEAD = 768


def fused_kernels(query: Tensor, value: Tensor) -> list[Kernel[Tensor]]:
    if query.is_cpu:
        return [Host()]
    width = rounded_up(max(query.shape[3], value.shape[3]), 8)
    if query.is_cuda:  # torch knows what this GPU and this build can run, and what the user has turned off
        sample = query.new_empty((1, 1, 8, width)).requires_grad_()
        case = cuda.SDPAParams(sample, sample, sample, None, 0.0, False, False)
        fits = cuda.can_use_flash_attention(case), cuda.can_use_efficient_attention(case)
        return [kernel for kernel, fit in zip((Flash(), Efficient()), fits) if fit]
    if query.device.type != "npu":
        return []
    if not private.has_op("npu::npu_fusion_attention"):  # such a device runs the CPU's kernels in place of its own
        return [Host()]
    return [Ascend()] if query.dtype in (*HALVES, torch.float32) and width <= _WIDEST_ASCEND_HEAD else []


class Host(Kernel[Tensor]):
    kind = "causal"

    def forward(self, block: Block[Tensor]) -> tuple[Tensor, Tensor]:
        inputs = self._inputs(*block[:3])
        output, logsumexp = private.host_attention(*inputs, 0.0, **self._options(block, inputs[0]))
        return output, logsumexp.unsqueeze(3)

    def backward(self, block: Block[Tensor], grad: Tensor, output: Tensor, logsumexp: Tensor) -> Sequence[Tensor]:
        inputs = self._inputs(grad, *block[:3], output)
        grads: Sequence[Tensor] = private.host_attention_backward(
            *inputs, logsumexp.squeeze(3), 0.0, **self._options(block, inputs[0])
        )
        return grads

    def _inputs(self, *tensors: Tensor) -> list[Tensor]:
        # Most CPUs multiply 16-bit numbers far slower than float32.
        return [_aligned(t.float() if t.is_cpu and t.dtype in HALVES else t, 1) for t in tensors]

    def _options(self, block: Block[Tensor], like: Tensor) -> dict[str, Any]:
        return {"is_causal": block.band == CAUSAL, "attn_mask": _bias(block, like, 1), "scale": block.scale}


class Flash(Kernel[Tensor]):
    """FlashAttention. It has tokens before heads."""

    kind = "banded"
    alignment = 8
    takes_masks = False

    def forward(self, block: Block[Tensor]) -> tuple[Tensor, Tensor]:
        inputs = [_aligned(tensor, 8).transpose(1, 2) for tensor in block[:3]]
        settings, options = self._settings(block)
        output, logsumexp, *_ = private.flash_attention(*inputs, *settings, False, **options)
        return output.transpose(1, 2), logsumexp.unsqueeze(3)

    def backward(self, block: Block[Tensor], grad: Tensor, output: Tensor, logsumexp: Tensor) -> Sequence[Tensor]:
        inputs = [_aligned(tensor, 8).transpose(1, 2) for tensor in (grad, *block[:3], output)]
        settings, options = self._settings(block)
        draws = [grad.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]  # only dropout reads them
        grads = private.flash_attention_backward(
            *inputs, logsumexp.squeeze(3).contiguous(), *settings, *draws, **options
        )
        return [tensor.transpose(1, 2) for tensor in grads]

    def _settings(self, block: Block[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        lengths = block.query.shape[2], block.key.shape[2]
        before, after = reach(block.band, *lengths)
        is_causal = (before, after) == (None, 0)
        window = {} if is_causal else {"window_size_left": before, "window_size_right": after}
        return (None, None, *lengths, 0.0, is_causal), {"scale": block.scale, **window}


class Efficient(Kernel[Tensor]):
    """The memory-efficient kernel. It takes float32 and masks, but needs a key head for each query head."""

    kind = "causal"
    alignment = 8
    has_one_width = False

    def forward(self, block: Block[Tensor]) -> tuple[Tensor, Tensor]:
        output, logsumexp, *_ = private.efficient_attention(
            *self._inputs(block), True, 0.0, block.band == CAUSAL, scale=block.scale
        )
        return output, logsumexp[:, :, : output.shape[2], None]

    def backward(self, block: Block[Tensor], grad: Tensor, output: Tensor, logsumexp: Tensor) -> Sequence[Tensor]:
        # It takes for granted how its forward lays these two out.
        output = _aligned(output.transpose(1, 2).contiguous(), 8).transpose(1, 2)
        margin = 0 if torch.version.hip else -output.shape[2] % 32
        logsumexp = functional.pad(logsumexp.squeeze(3), (0, margin), value=math.inf).contiguous()
        draw, wanted = torch.empty((), dtype=torch.int64, device="cpu"), [True, True, True, False]
        query_grad, *grads, _ = private.efficient_attention_backward(
            _aligned(grad, 8),
            *self._inputs(block),
            *(output, logsumexp, draw, draw, 0.0, wanted, block.band == CAUSAL),
            scale=block.scale,
        )
        if (heads := block.key.shape[1]) != block.query.shape[1]:
            grads = [tensor.unflatten(1, (heads, -1)).sum(2, dtype=torch.float32) for tensor in grads]
        return query_grad, *grads

    def _inputs(self, block: Block[Tensor]) -> list[Tensor | None]:
        query, bias = block.query, _bias(block, block.query, 8)
        tensors = [_aligned(with_heads(tensor, query.shape[1]), 8) for tensor in block[:3]]
        return [*tensors, None if bias is None else bias.expand(*query.shape[:3], -1)]


class Ascend(Kernel[Tensor]):
    """Its statistics are each query's largest score and its sum of weights relative to that, both eight times over."""

    kind = "banded"
    alignment = 16

    def forward(self, block: Block[Tensor]) -> tuple[Tensor, Tensor]:
        output, peak, total, *_ = torch.ops.npu.npu_fusion_attention(
            *block[:3], block.query.shape[1], "BNSD", scale=block.scale, **self._options(block)
        )
        return output, peak[..., :1] + total[..., :1].log()

    def backward(self, block: Block[Tensor], grad: Tensor, output: Tensor, logsumexp: Tensor) -> Sequence[Tensor]:
        peak = logsumexp.expand(-1, -1, -1, 8).contiguous()
        grads: Sequence[Tensor] = torch.ops.npu.npu_fusion_attention_grad(
            *(*block[:3], grad, block.query.shape[1], "BNSD"),
            softmax_max=peak,
            softmax_sum=torch.ones_like(peak),
            attention_in=output,
            scale_value=block.scale,
            **self._options(block),
        )
        return grads[:3]

    def _options(self, block: Block[Tensor]) -> dict[str, Any]:
        (batch, _, queries, _), keys, mask = block.query.shape, block.key.shape[2], block.mask
        if mask is not None:
            leading = (1, 1) if mask.shape[:2] == (1, 1) else (batch, mask.shape[1])
            return {"atten_mask": ~mask.expand(*leading, queries, keys)}
        if block.band == OPEN:
            return {}
        mode, before, after = ascend_sparsity(block.band, queries, keys)
        triangle = _ascend_triangle(block.query.device)
        return {"atten_mask": triangle, "sparse_mode": mode, "pre_tockens": before, "next_tockens": after}


def with_heads(tensor: Tensor, heads: int) -> Tensor:
    """Each head repeated for the run of query heads that it serves."""
    own = tensor.shape[1]
    return tensor if own == heads else tensor.unsqueeze(2).expand(-1, -1, heads // own, -1, -1).flatten(1, 2)


def _aligned(tensor: Tensor, multiple: int) -> Tensor:
    """Kernels read whole rows, which start at multiples of so many elements."""
    *strides, last = tensor.stride()
    if last == 1 and not any(step % multiple for step in (*strides, tensor.storage_offset())):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _bias(block: Block[Tensor], like: Tensor, multiple: int) -> Tensor | None:
    """The mask as numbers to add to the scores, in aligned rows."""
    if block.mask is None:
        return None
    keys = block.key.shape[2]
    rows = like.new_full((*block.mask.shape[:3], rounded_up(keys, multiple)), -math.inf)
    return rows[..., :keys].masked_fill_(block.mask, 0)


@functools.cache
def _ascend_triangle(device: torch.device) -> Tensor:
    return torch.ones(ASCEND_MASK_SIDE, ASCEND_MASK_SIDE, dtype=torch.bool, device=device).triu(1)
