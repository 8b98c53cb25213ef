"""Backward in pieces on MindSpore."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mindspore import Tensor

from hyper_parallel.platform.common.graph_split import find_forks, observing
from hyper_parallel.platform.mindspore import private


class MindSporeTape:
    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        flag, enabled = private.executor.grad_flag(), private.executor.enable_grad()
        private.executor.set_grad_flag(True)
        private.executor.set_enable_grad(True)
        try:
            yield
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

        def finish() -> list[Tensor | None]:
            with contextlib.ExitStack() as hooks:
                for fork in forks:
                    later.extend((private.GradientEdge(*edge, None), grad) for edge, grad in fork.finished)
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

        return finish


def _gradients(
    pairs: Sequence[tuple[Any, Tensor]], leaves: Sequence[Tensor], keep_graph: bool = False
) -> list[Tensor | None]:
    if not (pairs and leaves):
        return [None] * len(leaves)
    roots, seeds = zip(*pairs)
    # `accumulate_grad=True` sums transposed gradients wrongly.
    return list(private.run_backward(roots, seeds, keep_graph, False, tuple(leaves), True, accumulate_grad=False))
