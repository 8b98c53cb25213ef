"""Autograd on torch."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from hyper_parallel.platform.api import Module, Node, SavingNode
from hyper_parallel.platform.api.tensor import P, R
from hyper_parallel.platform.common.backend import NodeCall, changed_in_place
from hyper_parallel.platform.common.graph_split import Edge, Fork, find_forks, observing
from hyper_parallel.platform.torch import private
from hyper_parallel.platform.torch.device import devices_in_use

_disabled: dict[object, Callable[..., Any]] = {}


class HyperParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: NodeCall[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        return call.forward(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not ctx.call.records_backward:
            raise RuntimeError(
                "create_graph=True cannot pass through a sharded weight, a collective or a custom op: the second "
                "derivative would lose their terms. Differentiate with respect to activations only, use a copy that is "
                "not sharded, or call hyper_parallel.custom_ops.unload()."
            )
        return ctx.call.backward(ctx, grads)  # type: ignore[no-any-return]


class TorchAutograd:
    def apply(self, node: Node[Tensor], inputs: Sequence[Tensor], constant: Collection[int] = ()) -> Sequence[Tensor]:
        refuse_transforms()
        outputs: Sequence[Tensor] = HyperParallel.apply(NodeCall(node, constant), *inputs)  # type: ignore[no-untyped-call]
        if isinstance(node, SavingNode) and node.runs_last and outputs[0].grad_fn is not None:
            private.set_sequence_nr(outputs[0].grad_fn, 0)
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

    def untraced(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        if _is_compiler_on():
            return _uncompiled(_outside_modes)(function, *args, **kwargs)  # type: ignore[no-any-return]
        return _outside_modes(function, *args, **kwargs)

    def uncompiled(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return (_uncompiled(_call) if _is_compiler_on() else _call)(function, *args, **kwargs)

    def compiled(self, function: Callable[P, R], backend: str) -> Callable[P, R] | None:
        if backend not in (known := torch.compiler.list_backends(("experimental",))):
            raise ValueError(f"torch.compile has no backend {backend!r}. It has {', '.join(known)}.")
        graphs = torch.compile(function, backend=backend, dynamic=False)

        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            with private.enable_subclasses():  # backward turns them off for shards, and a replay would compile again
                return graphs(*args, **kwargs)

        return run

    def uncompilable(self, function: Callable[P, R]) -> Callable[P, R]:
        return _uncompiled(function)

    def autocast_state(self, module: Module) -> Callable[[], AbstractContextManager[object]]:
        casts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled())
            for kind in devices_in_use()
        ]
        return functools.partial(_recording, casts)

    def stand_in(self, tensor: Tensor, requires_grad: bool) -> Tensor:
        return tensor.detach().requires_grad_(requires_grad)

    def before_backward(self, tensor: Tensor, callback: Callable[[], None]) -> None:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(lambda grads: callback())

    def record(self) -> AbstractContextManager[object]:
        return torch.enable_grad()

    def backward(
        self, outputs: Sequence[Tensor], grads: Sequence[Tensor], anchor: Tensor, weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        _accumulate(list(zip(outputs, grads)))
        return []

    def backward_inputs(
        self, outputs: Sequence[Tensor], grads: Sequence[Tensor], anchor: Tensor, weights: Sequence[Tensor]
    ) -> Callable[[], list[Tensor | None]]:
        forks, leads = find_forks(
            [output.grad_fn for output in outputs],
            lambda node: getattr(node, "variable", None) is anchor,
            id,
            BackwardCFunction,
        )
        now = [pair for pair, lead in zip(zip(outputs, grads), leads) if lead]
        later: list[tuple[Any, Tensor]] = [pair for pair, lead in zip(zip(outputs, grads), leads) if not lead]
        if now:
            with observing(forks):
                roots, seeds = zip(*now)
                private.run_engine(roots, seeds, True, False, (anchor,), True, accumulate_grad=False)

        def finish() -> list[Tensor | None]:
            pairs = [pair for fork in forks for pair in fork.finished]
            unfinished = deque(fork for fork in forks if fork.incoming)
            forks.clear()
            pairs += _weight_sides(unfinished)
            _accumulate(later + [(GradientEdge(*edge), grad) for edge, grad in pairs])
            return []

        return finish


def refuse_transforms() -> None:
    if private.functorch_is_active():
        raise RuntimeError(
            "torch.func transforms cannot pass through a sharded module or a collective. Use torch.autograd.grad."
        )


def _is_compiler_on() -> bool:
    """Turning it off takes microseconds, and seconds to load it if it is not loaded."""
    return torch.compiler.is_compiling() or private.compiler_callback() is not None


def _call(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    return function(*args, **kwargs)


def _outside_modes(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    if not private.dispatch_mode_count():
        return function(*args, **kwargs)
    with private.disable_dispatch_modes():
        return function(*args, **kwargs)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    if function not in _disabled:  # the compiler warns of each `functools.cache` that it meets
        _disabled[function] = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return _disabled[function]


@contextlib.contextmanager
def _recording(casts: list[tuple[str, torch.dtype, bool, bool]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(True))
        for kind, dtype, enabled, cached in casts:
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled, cached))
        yield


def _accumulate(pairs: Sequence[tuple[Any, Tensor]]) -> None:
    if pairs:
        roots, seeds = zip(*pairs)
        private.run_engine(roots, seeds, False, False, (), True, accumulate_grad=True)


def _weight_sides(forks: deque[Fork]) -> list[tuple[Edge, Tensor]]:
    """Run each fork for its weight edges alone.

    A node computes only the gradients that the running pass wants. So the forks are called by hand, from inside a
    pass that asks for just those edges. Rooting a pass at the forks would not do: from a weight's later use, it would
    walk down the input side to the earlier one.
    """
    found: list[tuple[Edge, Tensor]] = []

    def call_forks(_: Tensor) -> None:
        while forks:
            fork = forks.popleft()  # the graph above it goes now, with what a recompute has brought back
            results = fork.node(*fork.incoming)
            results = results if isinstance(results, tuple) else (results,)
            found.extend((edge, results[slot]) for slot, edge in fork.weight_edges.items() if results[slot] is not None)

    if forks:
        trigger = torch.zeros((), device="cpu", requires_grad=True)
        trigger.register_hook(call_forks)  # type: ignore[no-untyped-call]
        wanted = [GradientEdge(*edge) for fork in forks for edge in fork.weight_edges.values()]
        private.run_engine(
            (trigger,), (trigger.detach(),), True, False, (trigger, *wanted), True, accumulate_grad=False
        )
    return found
