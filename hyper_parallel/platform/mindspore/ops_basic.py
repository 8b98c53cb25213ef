"""What the files of MindSpore's ops share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import mindspore
from mindspore import Tensor, ops

from hyper_parallel.platform.api import Shape
from hyper_parallel.platform.mindspore.autograd import MindSporeAutograd
from hyper_parallel.platform.mindspore.memory import MindSporeMemory

_MEMORY, _AUTOGRAD = MindSporeMemory(), MindSporeAutograd()
HALVES = (mindspore.float16, mindspore.bfloat16)


def _false(*operands: object) -> bool:
    return False


def false_when_compiled(test: Callable[..., bool]) -> Callable[..., bool]:
    """The compiler reads the source of the original, so a graph gets the plain ops."""
    return functools.wraps(_false)(test)


def select_rows(tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
    if tensor.size and indices.size:
        return ops.gather(tensor, indices, dim)
    return zeros_from((*tensor.shape[:dim], *indices.shape, *tensor.shape[dim + 1 :]), tensor)


def batched_matmul(left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
    if not (left.size and right.size):
        return zeros_from((*left.shape[:-1], right.shape[-2 if transpose_right else -1]), left, right)
    product: Tensor = matmul_kernel(left.ndim > 2, False, transpose_right)(left, right)
    return product


@functools.cache
def matmul_kernel(batched: bool, transpose_left: bool, transpose_right: bool) -> ops.BatchMatMul | ops.MatMul:
    # On the CPU these take a fifth of the time of `@`.
    return (ops.BatchMatMul if batched else ops.MatMul)(transpose_a=transpose_left, transpose_b=transpose_right)


def softmax(tensor: Tensor, dim: int) -> Tensor:
    """MindSpore keeps the backward that it builds at the first call. Over one element, that lacks the sum."""
    return ops.softmax(tensor, dim) if tensor.shape[dim] != 1 else tensor * 0 + 1


def on_npu(tensor: Tensor) -> bool:
    return _MEMORY.device_of(tensor) == "npu" and tensor.size > 0


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(mindspore.float32) if tensor.dtype in HALVES else tensor


def cast_like(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.dtype == like.dtype else tensor.to(like.dtype)


class _Zeros:
    """Stands in for an op on no elements, where MindSpore's kernels fail or leave gradients uninitialised."""

    def __init__(self, shape: Shape, inputs: Sequence[Tensor]) -> None:
        self._shape, self._device = shape, _MEMORY.device_of(inputs[0])
        self._inputs = [(tensor.shape, _MEMORY.dtype_name(tensor)) for tensor in inputs]

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [_MEMORY.zeros(self._shape, self._inputs[0][1], self._device)]

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        return [_MEMORY.zeros(shape, dtype, self._device) for shape, dtype in self._inputs]


def zeros_from(shape: Shape, *inputs: Tensor) -> Tensor:
    """Zeros in the first input's dtype. Backward reaches every input, since a collective behind one must still run."""
    return _AUTOGRAD.apply(_Zeros(tuple(shape), inputs), inputs)[0]
