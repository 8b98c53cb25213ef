"""Maths on torch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hyper_parallel.platform.torch import private
from hyper_parallel.platform.torch.memory import NATIVE_DTYPES


class TorchOps:
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(NATIVE_DTYPES[dtype])

    def cat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        return torch.cat(list(tensors), dim)

    def narrow(self, tensor: Tensor, dim: int, start: int, length: int) -> Tensor:
        return tensor.narrow(dim, start, length)

    def transpose(self, tensor: Tensor, first: int, second: int) -> Tensor:
        return tensor.transpose(first, second)

    def norm(self, tensors: Sequence[Tensor], order: float) -> Tensor:
        with torch.no_grad(), private.disable_subclasses():
            filled = [tensor for tensor in tensors if tensor.numel()] or [tensors[0].new_zeros(1)]
            narrow = [tensor for tensor in filled if tensor.element_size() < 4]
            wide = [tensor for tensor in filled if tensor.element_size() >= 4]
            norms = [*(private.foreach_norm(narrow, order, dtype=torch.float32) if narrow else ())]
            norms += private.foreach_norm(wide, order) if wide else ()
            total: Tensor = torch.linalg.vector_norm(torch.stack(norms), order)
            return total.float()

    def clamp_max(self, tensor: Tensor, limit: float) -> Tensor:
        return tensor.clamp(max=limit)
