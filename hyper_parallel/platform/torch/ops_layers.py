"""The ops of a transformer's layers on torch. `torch.ops.npu` holds Ascend's kernels once torch_npu is loaded."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.platform.api import Shape
from hyper_parallel.platform.torch.memory import NATIVE_DTYPES
from hyper_parallel.transport.arrays import Array


class TorchLayerOps:
    def lazy_parameter(self, shape: Shape, dtype: str, draw: Callable[[], Array]) -> tuple[Tensor, bool]:
        return torch.nn.Parameter(torch.empty(shape, dtype=NATIVE_DTYPES[dtype])), False  # no page is touched

    def linear(self, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(tensor, weight, bias)

    def embedding(self, ids: Tensor, weight: Tensor) -> Tensor:
        return functional.embedding(ids, weight)

    def rms_norm(self, tensor: Tensor, weight: Tensor, eps: float) -> Tensor:
        if _on_npu(tensor):
            normed: Tensor = torch.ops.npu.npu_rms_norm(tensor, weight, epsilon=eps)[0]
            return normed
        return functional.rms_norm(tensor, weight.shape, weight, eps)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if _on_npu(gate):
            gated: Tensor = torch.ops.npu.npu_swiglu(torch.cat((gate, up), -1), dim=-1)
            return gated
        return functional.silu(gate) * up

    def rotary(self, tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if _on_npu(tensor):
            rotated: Tensor = torch.ops.npu.npu_rotary_mul(tensor, cos, sin)
            return rotated
        first, second = tensor.chunk(2, -1)
        return torch.addcmul(tensor * cos, torch.cat((-second, first), -1), sin)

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

    def cross_entropy(self, logits: Tensor, labels: Tensor, ignore_index: int = -100) -> Tensor:
        rows = logits.reshape(-1, logits.shape[-1]).float()
        return functional.cross_entropy(rows, labels.reshape(-1), ignore_index=ignore_index, reduction="sum")


def _on_npu(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == "npu" and tensor.numel() > 0
