"""A group of SwiGLU experts, and the way of the tokens to them and back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.dtensor.averaging import AVERAGED_OVER
from hyper_parallel.dtensor.moves import Move, keep, shapes_in
from hyper_parallel.expert_parallel import plain
from hyper_parallel.expert_parallel.dispatch import Dispatch, Shuffle, plan_dispatch
from hyper_parallel.expert_parallel.fused import overlapped
from hyper_parallel.nn import Init, WeightedLayer
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor
from hyper_parallel.platform.common.replay import remembered
from hyper_parallel.transport.arrays import Array

MATRICES = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Spread:
    """How the experts lie on the ranks of a mesh."""

    mesh: DeviceMesh
    owned: tuple[range, ...]
    chunks: int | None  # None for the plain path


class Experts(WeightedLayer):
    """Each matrix is [experts x hidden, inner]: expert e computes (silu(x @ gate[e]) * (x @ up[e])) @ down[e].T.

    So expert parallel cuts rows, tensor parallel cuts columns, and fully_shard divides evenly however few experts a
    rank has.
    """

    def __init__(self, hidden_size: int, intermediate_size: int, num_experts: int, init: Init) -> None:
        super().__init__(init)
        self.hidden_size, self.num_experts = hidden_size, num_experts
        self.spread: Spread | None = None
        for name in MATRICES:
            self.add_parameter(name, (num_experts * hidden_size, intermediate_size))

    def forward(self, tokens: Tensor, weights: Tensor, choices: Array) -> Tensor:
        """For each token, the weighted sum of its experts' outputs. `weights` and `choices` are [tokens, top_k]."""
        if (ranks := vars(self).get(AVERAGED_OVER, 1)) == 1:
            return self._mix(tokens, weights, choices)
        # Only what lies in between is divided: the matrices. They are far larger than these tensors.
        restore, divide = Move(keep, lambda grad: grad * ranks), Move(keep, lambda grad: grad / ranks)
        return divide(self._mix(restore(tokens), restore(weights), choices))

    def _mix(self, tokens: Tensor, weights: Tensor, choices: Array) -> Tensor:
        spread, matrices = self.spread, [getattr(self, name) for name in MATRICES]
        dispatch = remembered(lambda: self._plan(choices))
        rows = _copying(dispatch.outgoing, choices.shape[1])(tokens)
        if spread is None:
            rows = plain.grouped_swiglu(rows, matrices, dispatch.chunks[0].counts)
        elif spread.chunks is None:
            rows = plain.exchanged(rows, matrices, dispatch.chunks[0], spread.mesh.get_group())
        else:
            rows = overlapped(rows, matrices, dispatch.chunks, spread.mesh.get_group())
        rows = plain.unshuffling(dispatch.outgoing)(rows).reshape((*choices.shape, self.hidden_size))
        return get_platform().ops.sum(rows * weights.reshape((*choices.shape, 1)), 1)

    def _plan(self, choices: Array) -> Dispatch:
        counts, spread = np.bincount(choices.ravel(), minlength=self.num_experts), self.spread
        if spread is None:
            return plan_dispatch(choices, counts[None], [range(self.num_experts)], 0, 1)
        group = spread.mesh.get_group()
        everyones = shapes_in(group, tuple(counts.tolist()), "counting the tokens for each expert")
        return plan_dispatch(choices, np.array(everyones), spread.owned, group.index, spread.chunks or 1)


def _copying(outgoing: Shuffle, top_k: int) -> Move:
    """A row for each choice, in the order in which they leave."""

    def back(grad: Tensor) -> Tensor:
        return get_platform().ops.sum(plain.selected(grad, outgoing.inverse).reshape((-1, top_k, grad.shape[1])), 1)

    return Move(lambda tokens: plain.selected(tokens, outgoing.order // top_k), back)
