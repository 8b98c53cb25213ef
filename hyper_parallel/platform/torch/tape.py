"""Backward in pieces on torch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from hyper_parallel.platform.common.graph_split import Edge, Fork, find_forks, observing
from hyper_parallel.platform.torch import private


class TorchTape:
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
