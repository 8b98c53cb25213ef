"""A feed-forward layer in which each token visits a few of many experts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hyper_parallel.expert_parallel.experts import Experts
from hyper_parallel.expert_parallel.plain import selected
from hyper_parallel.expert_parallel.router import Router, RouterOptions
from hyper_parallel.nn import Init, Layer
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Module, Tensor
from hyper_parallel.transport.arrays import Array

_DEFAULT_ROUTER = RouterOptions()


class MixtureOfExperts(Layer):
    """A top-k router, `gate`, and SwiGLU `experts`. No token is ever dropped.

    `shared_expert` is any module from hidden states to hidden states. All tokens pass through it too.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        router: RouterOptions = _DEFAULT_ROUTER,
        *,
        shared_expert: Module | None = None,
        init: Init | None = None,
    ) -> None:
        super().__init__()
        if not all(type(size) is int and size > 0 for size in (hidden_size, intermediate_size, num_experts)):
            raise ValueError(
                "hidden_size, intermediate_size and num_experts must be positive whole numbers, not "
                f"{hidden_size!r}, {intermediate_size!r} and {num_experts!r}."
            )
        if not isinstance(router, RouterOptions):
            raise TypeError(f"router takes a RouterOptions, such as RouterOptions(top_k=2), not {router!r}.")
        if router.top_k > num_experts:
            raise ValueError(f"A token cannot visit {router.top_k} of {num_experts} experts. Lower top_k.")
        init = init or Init.unnamed()
        self.gate = Router(hidden_size, num_experts, router, init / "gate")
        self.experts = Experts(hidden_size, intermediate_size, num_experts, init / "experts")
        self.shared_expert: Any = shared_expert

    def forward(self, hidden: Tensor, padding: Tensor | None = None) -> Tensor:
        """`hidden` is [..., seq, hidden]. Tokens where `padding`, [..., seq], is true count in no loss and no load."""
        ops, memory = get_platform().ops, get_platform().memory
        shape, size = tuple(hidden.shape), self.experts.hidden_size
        if len(shape) < 2 or shape[-1] != size:
            raise ValueError(f"These experts take hidden states of shape [..., seq, {size}], not {shape}.")
        if padding is not None and tuple(padding.shape) != shape[:-1]:
            raise ValueError(f"padding needs one flag a token, in shape {shape[:-1]}, not {tuple(padding.shape)}.")
        sequences = math.prod(shape[:-2])
        if not sequences * shape[-2]:
            # Padding stands in, so that this rank's graph, and the order of its collectives, is that of its peers.
            rows = max(1, sequences)
            zeros = memory.zeros((rows, 1, size), memory.dtype_name(hidden), memory.device_of(hidden))
            output = self._mix(zeros + ops.sum(hidden), np.zeros((rows, 1), bool))
            return selected(output, np.empty(0, np.int64)).reshape(shape)
        counted = np.ones(shape[:-1], bool) if padding is None else memory.to_numpy(padding) == 0
        return self._mix(hidden, counted.reshape(sequences, -1))

    def _mix(self, hidden: Tensor, counted: Array) -> Tensor:
        tokens = hidden.reshape((-1, hidden.shape[-1]))
        # Its shapes change with every choice of the router, so a compiler would gain nothing.
        routed = get_platform().autograd.untraced(lambda: self.experts(tokens, *self.gate(tokens, counted)))
        output: Tensor = routed.reshape(hidden.shape)
        return output if self.shared_expert is None else output + self.shared_expert(hidden)
