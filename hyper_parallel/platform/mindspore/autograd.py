"""Autograd on MindSpore."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mindspore
from mindspore import Tensor

from hyper_parallel.platform.api import Node
from hyper_parallel.platform.common.saved import changed_in_place
from hyper_parallel.platform.mindspore import private


class HyperParallel(private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.node, constant = call.node, call.constant
        ctx.set_materialize_grads(False)
        outputs = tuple(ctx.node.forward(*inputs))
        if constant:
            ctx.mark_non_differentiable(*[outputs[i] for i in constant])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.node.backward(*grads)


class _Call:
    """Carries arguments that MindSpore would otherwise try to convert."""

    def __init__(self, node: Node[Tensor], constant: Collection[int]) -> None:
        self.node, self.constant = node, constant


class _Kept:
    """A saved tensor. Only the original knows its version, but holding that for good would leak the graph."""

    __slots__ = ("changed", "data", "original", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.data, self.version, self.changed = tensor.data, private.version(tensor), False
        self.original: Tensor | None = tensor

    def settle(self) -> None:
        if self.original is not None:
            self.changed, self.original = private.version(self.original) != self.version, None

    def __call__(self) -> Tensor:
        self.settle()
        if self.changed:
            raise changed_in_place(self.data.shape)
        return self.data


class MindSporeAutograd:
    def apply(self, node: Node[Tensor], inputs: Sequence[Tensor], constant: Collection[int] = ()) -> Sequence[Tensor]:
        if not private.is_recording():
            return node.forward(*inputs)
        outputs = HyperParallel.apply(_Call(node, constant), *inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def no_grad(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = private.no_grad()
        return context

    def is_recording(self) -> bool:
        return bool(private.is_recording())

    def requires_grad(self, tensor: Tensor) -> bool:
        return tensor.requires_grad if isinstance(tensor, mindspore.Parameter) else bool(private.requires_grad(tensor))

    def value_and_grad(
        self, function: Callable[[], Tensor], leaves: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor | None]]:
        is_nested = private.executor.grad_flag()
        try:
            value, grads = mindspore.value_and_grad(lambda: function(), None, list(leaves))()
        except BaseException:
            if not is_nested:
                private.executor.clear_res()  # or it goes on recording, and takes the next call for a nested one
            raise
        return value, list(grads)

    def backward_id(self) -> int | None:
        task: int = private.backward_id()
        return None if task < 0 else task

    def after_backward(self, callback: Callable[[], None]) -> None:
        private.queue_callback(callback)

    @contextlib.contextmanager
    def swap_saved(self, swap: Callable[[Tensor], Callable[[], Tensor] | None]) -> Iterator[None]:
        kept: list[_Kept] = []

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if restore := swap(tensor):
                return restore
            kept.append(_Kept(tensor))
            return kept[-1]

        try:
            with mindspore.saved_tensors_hooks(pack, lambda restore: restore()):
                yield
        finally:
            while kept:
                kept.pop().settle()

    def is_swapping(self) -> bool:
        return bool(private.saved_tensor_hook_is_active())

    def untraced(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)
