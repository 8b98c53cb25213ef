"""A feed-forward layer in which each token visits a few of many experts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType

import numpy as np

from hyper_parallel.core.grads import AVERAGED_OVER
from hyper_parallel.core.params import STACK
from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.expert_parallel.batches import Adapters, Factors, Work, swiglu_of
from hyper_parallel.expert_parallel.dispatch import Dispatch, dispatch_and_combine, plan_alone, plan_together
from hyper_parallel.expert_parallel.fused import overlapped
from hyper_parallel.expert_parallel.router import Router, RouterOptions
from hyper_parallel.expert_parallel.runs import no_rows, permuting, selected
from hyper_parallel.nn import Init, Layer, WeightedLayer
from hyper_parallel.platform import Module, Tensor, autograd, memory, ops
from hyper_parallel.platform.common.collectives import LinearMap, keep
from hyper_parallel.platform.common.replay import remembered
from hyper_parallel.transport.arrays import Array

MATRICES = ("gate_proj", "up_proj", "down_proj")
# LoRA's factors for each of them. Gate and up share the first, as in transformers, where they are one weight.
FACTORS = ("lora_A_gate_up", "lora_B_gate"), ("lora_A_gate_up", "lora_B_up"), ("lora_A_down", "lora_B_down")
_DEFAULT_ROUTER = RouterOptions()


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

    _scales: Mapping[str, float] = MappingProxyType({})  # of its adapters, by the name of the first factor

    def __init__(self, hidden_size: int, intermediate_size: int, num_experts: int, init: Init) -> None:
        super().__init__(init)
        self.hidden_size, self.num_experts = hidden_size, num_experts
        self.spread: Spread | None = None
        stacks = vars(self)[STACK] = {name: (num_experts, name != "down_proj") for name in MATRICES}
        for name in MATRICES:
            self.add_parameter(name, (num_experts * hidden_size, intermediate_size))
            vars(getattr(self, name))[STACK] = stacks[name]

    def forward(self, tokens: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        """For each token, the weighted sum of its experts' outputs. `weights` and `choices` are [tokens, top_k]."""
        if (ranks := vars(self).get(AVERAGED_OVER, 1)) == 1:
            return self._mix(tokens, weights, choices)
        # Only what lies in between is divided: the matrices. They are far larger than these tensors.
        restore, divide = LinearMap(keep, lambda grad: grad * ranks), LinearMap(keep, lambda grad: grad / ranks)
        return divide(self._mix(restore(tokens), restore(weights), choices))

    def _mix(self, tokens: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        spread, matrices = self.spread, [getattr(self, name) for name in MATRICES]
        work, adapters = Work.of(tokens, matrices[0]), self._adapters(memory.dtype_name(tokens))
        if spread is None or len(spread.owned) == 1:
            dispatch = remembered(lambda: plan_alone(choices, self.num_experts, work))
            rows = swiglu_of(_copies(tokens, dispatch, choices), matrices, dispatch.chunks[0].arrangement, adapters)
        else:
            group, chunks = spread.mesh.get_group(), None if adapters else spread.chunks  # the fused path has none
            dispatch = remembered(lambda: plan_together(choices, spread.owned, group, chunks, work))
            rows = _copies(tokens, dispatch, choices)
            if chunks is None:
                rows = dispatch_and_combine(rows, matrices, dispatch.chunks[0], group, adapters)
            else:
                rows = overlapped(rows, matrices, dispatch.chunks, group)
        return ops.unpermute_tokens(rows, weights, dispatch.order, dispatch.inverse)

    def _adapters(self, dtype: str) -> Adapters:
        return [
            Factors(ops.cast(getattr(self, a), dtype), ops.cast(getattr(self, b), dtype), self._scales[a])
            if a in self._scales
            else None
            for a, b in (FACTORS if self._scales else ())
        ]


def _copies(tokens: Tensor, dispatch: Dispatch, choices: Tensor) -> Tensor:
    """A row for each choice, in the order in which they leave."""
    return ops.permute_tokens(tokens, dispatch.order, dispatch.inverse, choices.shape[1])


class MixtureOfExperts(Layer):
    """A top-k router, `gate`, and SwiGLU `experts`. No token is ever dropped.

    `shared_expert` is any module from hidden states to hidden states. All tokens pass through it too.
    """

    shared_name, bias_name = "shared_expert", "expert_bias"  # a subclass may follow another model's names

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
        router.check(num_experts)
        init = init or Init.unnamed()
        self.gate = Router(hidden_size, num_experts, router, init / "gate", self.bias_name)
        self.experts = Experts(hidden_size, intermediate_size, num_experts, init / "experts")
        setattr(self, self.shared_name, shared_expert)

    def forward(self, hidden: Tensor, padding: Tensor | None = None, unrouted: Array | None = None) -> Tensor:
        """`hidden` is [..., seq, hidden]. Tokens where `padding`, [..., seq], is true count in no loss and no load.

        Nor do those that the numpy array `unrouted` marks. The host knows them, so they are not sent to any expert.
        """
        shape, size = tuple(hidden.shape), self.experts.hidden_size
        if len(shape) < 2 or shape[-1] != size:
            raise ValueError(f"These experts take hidden states of shape [..., seq, {size}], not {shape}.")
        for name, flags in ("padding", padding), ("unrouted", unrouted):
            if flags is not None and tuple(flags.shape) != shape[:-1]:
                raise ValueError(f"{name} needs one flag a token, in shape {shape[:-1]}, not {tuple(flags.shape)}.")
        sequences, device = math.prod(shape[:-2]), memory.device_of(hidden)
        if not sequences * shape[-2]:
            # Padding stands in, so that this rank's graph, and the order of its collectives, is that of its peers.
            rows = max(1, sequences)
            zeros = memory.zeros((rows, 1, size), memory.dtype_name(hidden), device)
            output = self._mix(zeros + ops.sum(hidden), rows, memory.zeros((rows, 1, 1), "bool", device))
            return no_rows(output).reshape(shape)
        counted = None
        if padding is not None:
            if memory.device_of(padding) != device:
                padding = memory.from_numpy(memory.to_numpy(padding), device)
            counted = ~padding if memory.dtype_name(padding) == "bool" else ops.equal(padding, 0)
        if unrouted is not None:
            routed = memory.from_numpy(np.logical_not(unrouted), device)
            counted = routed if counted is None else counted & routed
        return self._mix(hidden, sequences, None if counted is None else counted.reshape((sequences, -1, 1)), unrouted)

    def _mix(self, hidden: Tensor, sequences: int, counted: Tensor | None, unrouted: Array | None = None) -> Tensor:
        tokens = hidden.reshape((-1, hidden.shape[-1]))
        experts = self.experts if unrouted is None else partial(self._without, unrouted.ravel())
        # Its shapes change with every choice of the router, so a compiler would gain nothing.
        routed = autograd.untraced(lambda: experts(tokens, *self.gate(tokens, sequences, counted)))
        output: Tensor = routed.reshape(hidden.shape)
        shared = getattr(self, self.shared_name)
        return output if shared is None else output + shared(hidden)

    def _without(self, unrouted: Array, tokens: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        """Zeros for the unrouted tokens, which would otherwise all crowd the same experts."""
        order, device = np.argsort(unrouted, kind="stable"), memory.device_of(tokens)
        count = len(order) - int(np.count_nonzero(unrouted))
        sent = max(1, count)  # so that this rank's graph, and the order of its collectives, is that of its peers
        there, back = (memory.from_numpy(indices, device) for indices in (order, np.argsort(order)))
        tokens, weights = (ops.narrow(permuting(there, back)(each), 0, 0, sent) for each in (tokens, weights))
        rows: Tensor = self.experts(tokens, weights, selected(choices, ops.narrow(there, 0, 0, sent)))
        return permuting(back, there)(ops.pad(rows if count else rows * 0, 0, 0, len(order) - sent))
