"""Stands in for ops on tensors with no elements, where MindSpore's kernels fail or leave gradients uninitialised."""

from __future__ import annotations

from collections.abc import Sequence

from mindspore import Tensor

from hyper_parallel.platform.api import Shape
from hyper_parallel.platform.mindspore.autograd import MindSporeAutograd
from hyper_parallel.platform.mindspore.memory import MindSporeMemory

_MEMORY, _AUTOGRAD = MindSporeMemory(), MindSporeAutograd()


class _Zeros:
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
