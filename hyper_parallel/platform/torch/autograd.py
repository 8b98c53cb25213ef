"""Autograd on torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.platform.api import Node
from hyper_parallel.platform.common.saved import changed_in_place
from hyper_parallel.platform.torch import private


class HyperParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Node[Tensor], constant: Collection[int], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.node = node
        ctx.set_materialize_grads(False)
        outputs = tuple(node.forward(*inputs))
        if constant:
            ctx.mark_non_differentiable(*[outputs[i] for i in constant])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True cannot pass through a sharded weight or a collective: the second derivative would "
                "lose their terms. Differentiate with respect to activations only, or use a copy that is not sharded."
            )
        return None, None, *ctx.node.backward(*grads)


class TorchAutograd:
    def apply(self, node: Node[Tensor], inputs: Sequence[Tensor], constant: Collection[int] = ()) -> Sequence[Tensor]:
        refuse_transforms()
        outputs: Sequence[Tensor] = HyperParallel.apply(node, constant, *inputs)  # type: ignore[no-untyped-call]
        return outputs

    def no_grad(self) -> AbstractContextManager[object]:
        return torch.no_grad()

    def is_recording(self) -> bool:
        return torch.is_grad_enabled()

    def requires_grad(self, tensor: Tensor) -> bool:
        return tensor.requires_grad

    def value_and_grad(
        self, function: Callable[[], Tensor], leaves: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor | None]]:
        with torch.enable_grad():
            value = function()
        return value.detach(), list(torch.autograd.grad(value, list(leaves), allow_unused=True))

    def backward_id(self) -> int | None:
        task: int = private.current_graph_task_id()
        return None if task < 0 else task

    def after_backward(self, callback: Callable[[], None]) -> None:
        private.queue_callback(callback)

    def swap_saved(self, swap: Callable[[Tensor], Callable[[], Tensor] | None]) -> AbstractContextManager[object]:
        version = private.version

        def pack(tensor: Tensor) -> Any:
            # An output that held itself would never be freed. The detached tensor shares its version.
            return swap(tensor) or (tensor.detach(), version(tensor))

        def unpack(packed: Any) -> Any:
            if type(packed) is not tuple:
                return packed()
            if version(packed[0]) != packed[1]:
                raise changed_in_place(packed[0].shape)
            return packed[0]

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def is_swapping(self) -> bool:
        return private.top_saved_tensors_hooks(True) is not None

    def untraced(self, function: Callable[..., Any], *args: Any) -> Any:
        # Nothing is being compiled unless the compiler is loaded, and loading it takes seconds.
        return (_uncompiled() if "torch._dynamo" in sys.modules else _outside_modes)(function, *args)


def refuse_transforms() -> None:
    if private.functorch_is_active():
        raise RuntimeError(
            "torch.func transforms cannot pass through a sharded module or a collective. Use torch.autograd.grad."
        )


def _outside_modes(function: Callable[..., Any], *args: Any) -> Any:
    if not private.dispatch_mode_count():
        return function(*args)
    with private.disable_dispatch_modes():
        return function(*args)


@functools.cache
def _uncompiled() -> Any:
    return torch.compiler.disable(_outside_modes)  # type: ignore[no-untyped-call]
