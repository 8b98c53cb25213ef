"""Autograd on MindSpore."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor

from hyper_parallel.platform.api import Module, Node
from hyper_parallel.platform.api.tensor import P, R
from hyper_parallel.platform.common.backend import NodeCall, changed_in_place
from hyper_parallel.platform.common.graph_split import Edge, find_forks, observing
from hyper_parallel.platform.mindspore import private


class HyperParallel(private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: NodeCall[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        return call.forward(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return ctx.call.backward(ctx, grads)  # type: ignore[no-any-return]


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
        outputs = HyperParallel.apply(NodeCall(node, ()), *inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        # `mark_non_differentiable` misnumbers the later outputs, and backward fails if another node has taken one.
        return [each.data if index in constant else each for index, each in enumerate(outputs)] if constant else outputs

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

    def untraced(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)

    def compiled(self, function: Callable[P, R], backend: str) -> Callable[P, R] | None:
        return None  # `jit` reads a cell's Parameters, which are the shards

    def uncompilable(self, function: Callable[P, R]) -> Callable[P, R]:
        return function

    uncompiled = untraced  # PyNative mode has no compiler or dispatch modes

    def autocast_state(self, module: Module) -> Callable[[], AbstractContextManager[object]]:
        amp = private.amp_strategy()
        lists = amp and (amp.get_amp_level(), amp.get_amp_dtype(), amp.get_white_list(), amp.get_black_list())
        return functools.partial(_recording, lists, getattr(module, "mixed_precision_type", None))

    def stand_in(self, tensor: Tensor, requires_grad: bool) -> Tensor:
        alias = tensor.data
        if requires_grad:
            private.set_requires_grad(alias, True)
        return alias

    def before_backward(self, tensor: Tensor, callback: Callable[[], None]) -> None:
        if not private.is_leaf(tensor):
            tensor.register_hook(lambda grad: callback())

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        flag, enabled = private.executor.grad_flag(), private.executor.enable_grad()
        private.executor.set_grad_flag(True)
        private.executor.set_enable_grad(True)
        try:
            yield
        except RuntimeError as error:
            if "pointer[top_cell_] is null" not in str(error):
                raise
            raise RuntimeError(
                "MindSpore runs a Cell's `bprop` only under its own grad functions, and so not in a pipeline. "
                "`Cell.recompute()` has one: pass use_reentrant=False, or use hyper_parallel's recompute."
            ) from error
        finally:
            private.executor.set_grad_flag(flag)
            private.executor.set_enable_grad(enabled)

    def backward(
        self, outputs: Sequence[Tensor], grads: Sequence[Tensor], anchor: Tensor, weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        return _gradients(list(zip(outputs, grads)), (anchor, *weights))[1:]

    def backward_inputs(
        self, outputs: Sequence[Tensor], grads: Sequence[Tensor], anchor: Tensor, weights: Sequence[Tensor]
    ) -> Callable[[], list[Tensor | None]]:
        nodes, anchor_node = [private.node_of(output) for output in outputs], private.node_of(anchor)
        anchor_key = None if anchor_node is None else private.node_id(anchor_node)
        forks, leads = find_forks(
            nodes, lambda node: private.node_id(node) == anchor_key, private.node_id, private.Function
        )
        later: list[tuple[Any, Tensor]] = [pair for pair, lead in zip(zip(outputs, grads), leads) if not lead]
        with observing(forks):
            _gradients([pair for pair, lead in zip(zip(outputs, grads), leads) if lead], (anchor,), keep_graph=True)

        def weight_sides() -> list[Tensor | None]:
            with contextlib.ExitStack() as hooks:
                for fork in forks:
                    later.extend((private.GradientEdge(*edge, outputs), grad) for edge, grad in fork.finished)
                    if fork.incoming:
                        later.extend(
                            (private.GradientEdge(fork.node, slot, None), grad)
                            for slot, grad in enumerate(fork.incoming)
                            if grad is not None
                        )
                        # Otherwise the pass would walk on from a weight's later use to its earlier one.
                        for slot in fork.input_slots:
                            private.cut_edge(fork.node, slot)
                        # Hooks on the node's outputs run again, and must not change the gradients twice.
                        hooks.callback(fork.node.register_prehook(lambda _, kept=fork.incoming: kept).remove)
                return _gradients(later, weights)

        def finish() -> list[Tensor | None]:
            # A Function's Python object does not keep its node alive. The outputs do, but only until edges are cut.
            loose = [edge for fork in forks for edge, _ in fork.finished if isinstance(edge[0], private.Function)]
            return _holding(loose, weight_sides) if loose else weight_sides()

        return finish


class _Trigger:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [each.data for each in inputs]

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        self._callback()
        return grads


def _holding(edges: Sequence[Edge], function: Callable[[], R]) -> R:
    """Call it from inside a pass that asks for these edges and never reaches them. Only a pass can hold their nodes."""
    autograd, results = MindSporeAutograd(), []
    leaf = autograd.stand_in(mindspore.from_numpy(np.zeros(1, np.float32)), True)
    with autograd.record():
        (root,) = autograd.apply(_Trigger(lambda: results.append(function())), [leaf])
    _gradients([(root, leaf.data)], [leaf, *(private.GradientEdge(*edge, None) for edge in edges)], keep_graph=True)
    return results.pop()


@contextlib.contextmanager
def _recording(amp: Any, precision: Any) -> Iterator[None]:
    with MindSporeAutograd().record(), contextlib.ExitStack() as stack:
        private.new_empty_graph()
        stack.callback(private.end_empty_graph)
        if amp:
            stack.enter_context(private.AmpDecorator(*amp))
        if precision is not None:  # `Cell.to_float`
            private.executor.set_mixed_precision_type(precision)
            stack.callback(private.executor.set_mixed_precision_type, private.MixedPrecisionType.NOTSET, False)
        yield


def _gradients(
    pairs: Sequence[tuple[Any, Tensor]], leaves: Sequence[Tensor], keep_graph: bool = False
) -> list[Tensor | None]:
    if not (pairs and leaves):
        return [None] * len(leaves)
    roots, seeds = zip(*pairs)
    # `accumulate_grad=True` sums transposed gradients wrongly.
    return list(private.run_backward(roots, seeds, keep_graph, False, tuple(leaves), True, accumulate_grad=False))
