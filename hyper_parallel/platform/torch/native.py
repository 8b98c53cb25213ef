"""Compiled kernels on torch's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.platform.api.native import Kernel
from hyper_parallel.platform.torch import private
from hyper_parallel.platform.torch.memory import NATIVE_DTYPES

_PLAIN = (Tensor, torch.nn.Parameter)


class CustomOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel[Tensor], *inputs: Tensor) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(*kernel.saves(inputs))
        return kernel.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("A custom op has no second derivative. Call hyper_parallel.custom_ops.unload() first.")
        return None, *ctx.kernel.backward(grad, ctx.saved_tensors, ctx.needs_input_grad[1:])


class TorchNative:
    @property
    def slow_on_host(self) -> tuple[str, ...]:
        # torch composes these of several passes, but spreads each pass over its threads.
        return ("rms_norm", "rotary", "swiglu") if torch.get_num_threads() == 1 else ()

    def is_plain(self, tensors: Sequence[Tensor], dtype: str) -> bool:
        if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or private.functorch_is_active():
            return False
        native = NATIVE_DTYPES[dtype]
        return all(type(t) in _PLAIN and t.dtype is native and t.is_cpu and _is_dense(t) for t in tensors)

    def address(self, tensor: Tensor) -> int:
        return tensor.data_ptr()

    def strides(self, tensor: Tensor) -> Sequence[int]:
        return tensor.stride()

    def mark_changed(self, tensors: Sequence[Tensor]) -> None:
        torch.autograd.graph.increment_version(list(tensors))

    def apply(self, kernel: Kernel[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        output: Tensor = CustomOp.apply(kernel, *inputs)  # type: ignore[no-untyped-call]
        return output


def _is_dense(tensor: Tensor) -> bool:
    """Whether its memory holds its values: `x.conj().imag` is stored with the other sign."""
    return tensor.layout is torch.strided and tensor.numel() > 0 and not (tensor.is_neg() or tensor.is_nested)
