"""Compiled kernels on MindSpore's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mindspore import Tensor

from hyper_parallel.platform.api.native import Kernel
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import NATIVE_DTYPES


class CustomOp(private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, kernel: Kernel[Tensor], *inputs: Tensor) -> Tensor:
        ctx.kernel = kernel
        if saved := kernel.saves(inputs):
            ctx.save_for_backward(*saved)
        ctx.has_saved = bool(saved)
        return kernel.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernel.backward(grad, ctx.saved_tensors if ctx.has_saved else (), ctx.needs_input_grad[1:])


class MindSporeNative:
    slow_on_host = ("adamw", "attention", "cross_entropy", "linear", "rms_norm", "rotary", "swiglu")

    def is_plain(self, tensors: Sequence[Tensor], dtype: str) -> bool:
        native = NATIVE_DTYPES[dtype]
        return not private.amp_strategy() and all(
            isinstance(t, Tensor) and t.dtype == native and not t.has_init and t.device == "CPU" and 0 not in t.shape
            for t in tensors
        )

    def address(self, tensor: Tensor) -> int:
        return tensor.data_ptr()

    def strides(self, tensor: Tensor) -> Sequence[int]:
        return tensor.stride()

    def mark_changed(self, tensors: Sequence[Tensor]) -> None:
        pass  # its own optimizers do not either

    def apply(self, kernel: Kernel[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        if not private.is_recording():
            return kernel.forward(*inputs)
        output: Tensor = CustomOp.apply(kernel, *inputs)
        return output
