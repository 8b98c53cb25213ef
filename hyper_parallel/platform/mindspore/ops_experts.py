"""What a mixture of experts needs of MindSpore."""

from __future__ import annotations

from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.api import Shape
from hyper_parallel.platform.common.grouped import GroupedProducts, ascend_takes, group_on_host
from hyper_parallel.platform.common.routing import TokenRouting
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.ops_basic import on_npu, zeros_from
from hyper_parallel.platform.mindspore.threads import kernel_threads
from hyper_parallel.transport.arrays import Array

_MEMORY = MindSporeMemory()
_GMM: Any = getattr(getattr(ops, "functional_overload", None), "gmm", None)  # experimental, so it may go


class MindSporeExpertOps(GroupedProducts[Tensor], TokenRouting[Tensor]):
    @property
    def host_threads(self) -> int:
        return kernel_threads()

    def topk(self, tensor: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if tensor.size:
            indices = ops.topk(_MEMORY.contiguous(tensor), k)[1].to(mindspore.int64)
        else:
            indices = _MEMORY.zeros((*tensor.shape[:-1], k), "int64", _MEMORY.device_of(tensor))
        return mint.gather(tensor, -1, indices) if indices.size else zeros_from(indices.shape, tensor), indices

    def argsort(self, tensor: Tensor) -> Tensor:
        if _MEMORY.device_of(tensor) == "cpu":
            return _MEMORY.host_tensor(np.argsort(_MEMORY.to_numpy(tensor), kind="stable"))
        return mint.sort(_MEMORY.alias(tensor), dim=-1, stable=True)[1]

    def bincount(self, keys: Tensor, bins: int) -> Tensor:
        rows = keys.shape[0]
        if on_npu(keys):
            counts = mint.zeros((rows, bins), dtype=mindspore.int32)
            ones = mint.full(keys.shape, 1, dtype=mindspore.int32)
            return mint.scatter_add(counts, 1, keys, ones).to(mindspore.int64)
        if not keys.size:
            return _MEMORY.zeros((rows, bins), "int64", _MEMORY.device_of(keys))
        cells = _on_host(keys).reshape(rows, -1) + bins * np.arange(rows)[:, None]
        return _MEMORY.host_tensor(np.bincount(cells.ravel(), minlength=rows * bins).reshape(rows, bins))

    def searchsorted(self, ascending: Tensor, values: Tensor) -> Tensor:
        if ascending.size and values.size:
            return mint.searchsorted(ascending, values, right=True)
        return _MEMORY.zeros(values.shape, "int64", _MEMORY.device_of(values))

    def group_by(self, keys: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
        device = _MEMORY.device_of(keys)
        if not keys.size:
            return keys, keys, _MEMORY.zeros((groups,), "int64", device)
        if not on_npu(keys):
            order, inverse, ends = map(_MEMORY.host_tensor, group_on_host(_on_host(keys), groups))
            return order, inverse, ends
        # Ascend sorts integers on its slow cores.
        ascending, order = mint.sort(keys.to(mindspore.float32), dim=-1, stable=True)
        inverse = mint.scatter(order, 0, order, _MEMORY.arange(0, keys.size, device))
        numbers = _MEMORY.arange(0, groups, device).to(mindspore.float32)
        return order, inverse, self.searchsorted(ascending, numbers)

    def _kernel_takes(self, like: Tensor, dtype: str, shape: Shape) -> bool:
        return _GMM is not None and on_npu(like) and ascend_takes(dtype, shape)

    def _matmul_kernel(self, rows: Tensor, matrices: Tensor, ends: Tensor, transpose_right: bool) -> Tensor:
        matrices = _MEMORY.contiguous(matrices)
        right = mint.transpose(matrices, 1, 2) if transpose_right else matrices
        product: Tensor = _GMM([_MEMORY.contiguous(rows)], [right], group_list=ends, group_type=0)[0]
        return product

    def _outer_kernel(self, left: Tensor, right: Tensor, ends: Tensor, filled: bool) -> Tensor:
        turned = mint.transpose(_MEMORY.contiguous(left), 0, 1)  # it must be a transposed view
        products: Tensor = _GMM([turned], [_MEMORY.contiguous(right)], group_list=ends, group_type=2)[0]
        if filled:
            return products
        # Its manual does not say what an empty group gets.
        starts = ops.cat((_MEMORY.zeros((1,), "int64", _MEMORY.device_of(ends)), ends[:-1]))
        return products.masked_fill(mint.eq(starts, ends).reshape((-1, 1, 1)), 0.0)


def _on_host(tensor: Tensor) -> Array:
    return _MEMORY.host_array(_MEMORY.contiguous(tensor))
