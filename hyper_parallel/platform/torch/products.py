"""Large float32 products through oneDNN, on processors for which MKL, behind `torch.mm`, has no tuned kernels."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.platform.torch.memory import TorchMemory

SMALLEST = 1 << 25  # multiplications. Below, the calls in Python cost more than is gained
# oneDNN compiles a kernel for each shape, and keeps a thousand. Ever new counts of routed or labelled tokens would
# fill a gigabyte with those, so it gets whole multiples of this, and MKL the rest.
_STEP = 64
_MEMORY = TorchMemory()


@functools.cache
def is_faster() -> bool:
    """By the processor and not by a timing, so that a run repeats bit for bit."""
    has_kernels = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"  # type: ignore[no-untyped-call]
    return has_kernels and "AuthenticAMD" in Path("/proc/cpuinfo").read_text(encoding="ascii")


def takes(rows: Tensor, weight: Tensor, *others: Tensor) -> bool:
    if torch.compiler.is_compiling() or not rows.is_cpu or weight.ndim != 2 or rows.ndim < 2:
        return False
    if rows.numel() * len(weight) < SMALLEST or rows.shape[-1] != weight.shape[1]:
        return False
    return _MEMORY.is_plain([rows, weight, *others], "float32") and bool(torch.backends.mkldnn.enabled) and is_faster()


def linear(tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Two nodes, so that a pipeline can put off the weight's gradient."""
    if torch.is_grad_enabled() and (tensor.requires_grad or weight.requires_grad):
        link = _ToWeight.apply(weight, [tensor]) if weight.requires_grad else None  # type: ignore[no-untyped-call]
        output: Tensor = _ToInput.apply(tensor, link, [weight])  # type: ignore[no-untyped-call]
    else:
        output = _product(tensor, weight)
    return output if bias is None else output.add_(bias)


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    is_recorded = torch.is_grad_enabled() and (rows.requires_grad or weight.requires_grad)
    if is_recorded or not _MEMORY.is_plain([rows, weight], "float32"):  # backward may be differentiated, or batched
        return rows @ weight.T
    flat = _of_matrices(rows.flatten(0, -2), weight if weight.T.is_contiguous() else weight.contiguous())
    output: Tensor = torch.ops.aten._unsafe_view(flat, (*rows.shape[:-1], -1))  # a view could not be written to
    return output


def _of_matrices(rows: Tensor, weight: Tensor) -> Tensor:
    count, width = rows.shape
    if min(count, width) < _STEP:
        return rows @ weight.T
    if left := count % _STEP:
        return torch.cat([_of_matrices(rows[:-left], weight), rows[-left:] @ weight.T])
    if (left := width % _STEP) and not weight.is_contiguous():  # a weight's gradient, which sums over the tokens
        return _of_matrices(rows[:, :-left], weight[:, :-left]).addmm_(rows[:, -left:], weight[:, -left:].T)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return product


class _ToWeight(torch.autograd.Function):
    """Its output takes no memory, and is there to get the gradient of the product."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, other: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*other)
        return weight.new_empty_strided((*other[0].shape[:-1], len(weight)), (0,) * other[0].ndim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _product(grad.reshape(-1, grad.shape[-1]).T, ctx.saved_tensors[0].flatten(0, -2).T), None


class _ToInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, link: Tensor | None, other: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*other if tensor.requires_grad else ())
        return _product(tensor, other[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        of_input, of_link, _ = ctx.needs_input_grad
        return _product(grad, ctx.saved_tensors[0].T) if of_input else None, grad if of_link else None, None
