"""Layers that torch composes of several ops, each of which saves a tensor. These save only their inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hyper_parallel.platform.common.backend import NodeCall
from hyper_parallel.platform.torch import private

LARGE_TABLE = 1 << 20


def pays(*tensors: Tensor) -> bool:
    """A compiler chooses what to save itself, and torch's transforms would need rules for these."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or private.functorch_is_active():
        return False
    if private.is_tracing() or private.is_in_forward_mode():
        return False
    first = tensors[0]
    return (
        all(type(each) in (Tensor, nn.Parameter) and each.dtype is first.dtype for each in tensors)
        and first.requires_grad
    )


def takes_sparse_gradient(table: Tensor) -> bool:
    """Autograd adds one to a tied head's gradient in place. Only `fully_shard` makes it dense again otherwise."""
    if torch.compiler.is_compiling() or not table.is_cpu or table.numel() < LARGE_TABLE:
        return False
    call = getattr(table.grad_fn, "call", None)
    is_gathered = isinstance(call, NodeCall) and type(call._node).__module__.startswith("hyper_parallel.fsdp.")
    return is_gathered and not (table._backward_hooks or table.retains_grad)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        # silu's backward kernel has no derivative, and a batch of gradients does not fit in place.
        if torch.is_grad_enabled() or not private.has_storage(grad):
            open_ = gate.sigmoid()
            return grad * up * open_ * (1 + gate * (1 - open_)), grad * gate * open_
        return torch.ops.aten.silu_backward(grad * up, gate), functional.silu(gate).mul_(grad)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(tensor, weight)
        ctx.eps = eps
        return functional.rms_norm(tensor, weight.shape, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        dtype = torch.promote_types(grad.dtype, torch.float32)
        (tensor, weight), grad = (each.to(dtype) for each in ctx.saved_tensors), grad.to(dtype)
        factor = (tensor.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
        normed, scaled = tensor * factor, grad * weight
        along = (scaled * normed).mean(-1, keepdim=True)
        weight_grad = (grad * normed).sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        return torch.addcmul(scaled, normed, along, value=-1) * factor, weight_grad, None
