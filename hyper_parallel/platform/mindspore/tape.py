"""Backward in pieces on MindSpore."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mindspore import Tensor

from hyper_parallel.platform.common.graph_split import find_forks, observing
from hyper_parallel.platform.mindspore import private

_executor = private.find("mindspore.graph.api", "_pynative_executor")
_run_backward = private.find("mindspore._c_expression", "run_backward")
_GradientEdge = private.find("mindspore.graph.api", "_GradientEdge")
_node_of = private.find("mindspore._c_expression", "TensorPy._grad_node").__get__


class MindSporeTape:
    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        flag, enabled = _executor.grad_flag(), _executor.enable_grad()
        _executor.set_grad_flag(True)
        _executor.set_enable_grad(True)
        try:
            yield
        finally:
            _executor.set_grad_flag(flag)
            _executor.set_enable_grad(enabled)

    def backward(
        self, outputs: Sequence[Tensor], grads: Sequence[Tensor], anchor: Tensor, weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        return _gradients(list(zip(outputs, grads)), (anchor, *weights))[1:]

    def backward_inputs(
        self, outputs: Sequence[Tensor], grads: Sequence[Tensor], anchor: Tensor, weights: Sequence[Tensor]
    ) -> Callable[[], list[Tensor | None]]:
        nodes, anchor_node = [_node_of(output) for output in outputs], _node_of(anchor)
        anchor_key = None if anchor_node is None else _key(anchor_node)
        forks, leads = find_forks(nodes, lambda node: _key(node) == anchor_key, _key, private.Function)
        later: list[tuple[Any, Tensor]] = [pair for pair, lead in zip(zip(outputs, grads), leads) if not lead]
        with observing(forks):
            _gradients([pair for pair, lead in zip(zip(outputs, grads), leads) if lead], (anchor,), keep_graph=True)

        def finish() -> list[Tensor | None]:
            with contextlib.ExitStack() as hooks:
                for fork in forks:
                    later.extend((_GradientEdge(*edge, None), grad) for edge, grad in fork.finished)
                    if fork.incoming:
                        later.extend(
                            (_GradientEdge(fork.node, slot, None), grad)
                            for slot, grad in enumerate(fork.incoming)
                            if grad is not None
                        )
                        # Otherwise the pass would walk on from a weight's later use to its earlier one.
                        for slot in fork.input_slots:
                            fork.node._set_next_edge(slot, None)
                        # Hooks on the node's outputs run again, and must not change the gradients twice.
                        hooks.callback(fork.node.register_prehook(lambda _, kept=fork.incoming: kept).remove)
                return _gradients(later, weights)

        return finish


def _key(node: Any) -> int:
    return int(node._unique_id())


def _gradients(
    pairs: Sequence[tuple[Any, Tensor]], leaves: Sequence[Tensor], keep_graph: bool = False
) -> list[Tensor | None]:
    if not (pairs and leaves):
        return [None] * len(leaves)
    roots, seeds = zip(*pairs)
    # `accumulate_grad=True` sums transposed gradients wrongly.
    return list(_run_backward(roots, seeds, keep_graph, False, tuple(leaves), True, accumulate_grad=False))
