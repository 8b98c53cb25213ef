"""What a mixture of experts needs of torch."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from hyper_parallel.platform.api import Shape
from hyper_parallel.platform.common.grouped import GroupedProducts, ascend_takes, group_on_host
from hyper_parallel.platform.common.routing import TokenRouting
from hyper_parallel.platform.torch.memory import TorchMemory

_MEMORY = TorchMemory()
_ALIGNMENT = 16  # bytes, of the addresses and strides that CUDA's kernel takes
_CUDA_MOST_GROUPS = 1023
_HOPPER, _BLACKWELL = 9, 10


class TorchExpertOps(GroupedProducts[Tensor], TokenRouting[Tensor]):
    @property
    def host_threads(self) -> int:
        return torch.get_num_threads()

    def topk(self, tensor: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = tensor.topk(k)
        return values, indices

    def argsort(self, tensor: Tensor) -> Tensor:
        return tensor.argsort(dim=-1, stable=True)

    def bincount(self, keys: Tensor, bins: int) -> Tensor:
        # torch's own reads the largest key on the host.
        return keys.new_zeros(keys.shape[0], bins).scatter_add_(1, keys, torch.ones_like(keys))

    def searchsorted(self, ascending: Tensor, values: Tensor) -> Tensor:
        return torch.searchsorted(ascending, values, right=True)

    def group_by(self, keys: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
        if keys.is_cpu:
            order, inverse, ends = map(torch.from_numpy, group_on_host(keys.numpy(), groups))
            return order, inverse, ends
        ascending, order = keys.float().sort(stable=True)  # Ascend sorts integers on its slow cores
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=keys.device))
        return (
            order,
            inverse,
            self.searchsorted(ascending, torch.arange(groups, dtype=torch.float32, device=keys.device)),
        )

    def _product_dtype(self, tensor: Tensor) -> str:
        device = tensor.device.type  # autocast knows neither kernel
        is_cast = torch.is_autocast_enabled(device) and tensor.dtype is not torch.float64
        return _MEMORY.dtype_name(torch.get_autocast_dtype(device) if is_cast else tensor)

    def _kernel_takes(self, like: Tensor, dtype: str, shape: Shape) -> bool:
        if like.device.type == "npu":
            return hasattr(torch.ops.npu, "npu_grouped_matmul") and ascend_takes(dtype, shape)
        # With any other dtype or GPU, `_grouped_mm` waits for its offsets and loops.
        return (
            dtype == "bfloat16"
            and _generation(like) in (_HOPPER, _BLACKWELL)
            and shape[0] <= _CUDA_MOST_GROUPS
            and all(width and 2 * width % _ALIGNMENT == 0 for width in shape[1:])
        )

    def _matmul_kernel(self, rows: Tensor, matrices: Tensor, ends: Tensor, transpose_right: bool) -> Tensor:
        return _launch(_dense(rows), _dense(matrices).mT if transpose_right else _dense(matrices), ends)

    def _outer_kernel(self, left: Tensor, right: Tensor, ends: Tensor, filled: bool) -> Tensor:
        # In this layout the groups are cut along the outer dim of both, so their sizes need no alignment.
        products = _launch(_dense(left).mT, _dense(right), ends)
        if filled or _generation(left) == _HOPPER:
            return products
        # Only Hopper's kernel is known to write zeros for an empty group.
        is_empty = ends == torch.nn.functional.pad(ends[:-1], (1, 0))
        return products.masked_fill_(is_empty[:, None, None], 0)


def _generation(tensor: Tensor) -> int | None:
    """The major compute capability of an NVIDIA GPU."""
    if tensor.device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(tensor.device)[0]


def _dense(tensor: Tensor) -> Tensor:
    """A gradient may be broadcast, and a gathered weight may start anywhere in its buffer."""
    if tensor.is_contiguous() and tensor.stride(-2) == tensor.shape[-1] and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _launch(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """With three dims in `right` the groups are runs of rows, and with two they are runs of the summed dim."""
    if left.device.type != "npu":
        return cast(Tensor, torch.ops.aten._grouped_mm(left, right, ends.int()))
    (product,) = torch.ops.npu.npu_grouped_matmul(
        [left], [right], group_list=ends, split_item=3, group_type=0 if right.ndim == 3 else 2, group_list_type=0
    )
    return cast(Tensor, product)
