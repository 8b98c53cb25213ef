"""What a mixture of experts needs of torch."""

from __future__ import annotations

from torch import Tensor


class TorchExpertOps:
    def topk(self, tensor: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = tensor.topk(k)
        return values, indices

    def argsort(self, tensor: Tensor) -> Tensor:
        return tensor.argsort(dim=-1, stable=True)
