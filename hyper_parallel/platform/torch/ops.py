"""Maths on torch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hyper_parallel.platform.torch import private
from hyper_parallel.platform.torch.memory import NATIVE_DTYPES
from hyper_parallel.platform.torch.ops_layers import TorchLayerOps
from hyper_parallel.platform.torch.ops_optimizer import TorchOptimizerOps


class TorchOps(TorchLayerOps, TorchOptimizerOps):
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

    def split(self, tensor: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
        return torch.split(tensor, list(sizes), dim)

    def pad(self, tensor: Tensor, dim: int, before: int, after: int, value: float = 0) -> Tensor:
        later_dims = tensor.ndim - 1 - dim % tensor.ndim
        return torch.nn.functional.pad(tensor, (0, 0) * later_dims + (before, after), value=value)

    def sum(self, tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return tensor.sum(dim, keepdim)

    def mean(self, tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return tensor.mean(dim, keepdim)

    def max(self, tensor: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return tensor.amax(dim, keepdim)

    def exp(self, tensor: Tensor) -> Tensor:
        return tensor.exp()

    def log(self, tensor: Tensor) -> Tensor:
        return tensor.log()

    def cos(self, tensor: Tensor) -> Tensor:
        return torch.cos(tensor)

    def sin(self, tensor: Tensor) -> Tensor:
        return torch.sin(tensor)

    def sigmoid(self, tensor: Tensor) -> Tensor:
        return tensor.sigmoid()

    def softmax(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.softmax(dim)

    def logsumexp(self, tensor: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return tensor.logsumexp(dim, keepdim)

    def equal(self, tensor: Tensor, other: Tensor | float) -> Tensor:
        return tensor == other

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
        return torch.where(condition, chosen, otherwise).to(chosen.dtype)

    def matmul(self, left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
        return left @ (right.mT if transpose_right else right)

    def index_select(self, tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
        return tensor.index_select(dim, indices)

    def take_along_dim(self, tensor: Tensor, indices: Tensor, dim: int) -> Tensor:
        return tensor.gather(dim, indices)

    def index_add(self, tensor: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        return tensor.index_add(0, indices, rows)

    def topk(self, tensor: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = tensor.topk(k)
        return values, indices

    def argsort(self, tensor: Tensor) -> Tensor:
        return tensor.argsort(dim=-1, stable=True)
