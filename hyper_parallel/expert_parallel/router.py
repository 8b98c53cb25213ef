"""Chooses each token's experts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.expert_parallel.tally import Routed, Tally
from hyper_parallel.nn import Init, WeightedLayer
from hyper_parallel.platform import Tensor, autograd, memory, modules, ops
from hyper_parallel.platform.common.replay import is_replaying, remembered
from hyper_parallel.transport.arrays import HALF_DTYPES

TINY = 1e-20  # all of a token's sigmoids may round to zero


@dataclass(frozen=True)
class RouterOptions:
    """How tokens choose experts, and what keeps the experts evenly loaded."""

    top_k: int = 2
    score_function: str = "softmax"  # or "sigmoid"
    normalize: bool = True  # whether the weights of a token's chosen experts add up to one
    balance_loss_coef: float = 0.01
    z_loss_coef: float = 0.0
    bias_update_rate: float = 0.0  # above zero, the router has an `expert_bias` that `balance_experts` moves
    groups: int = 1  # runs of experts, each as good for a token as the sum of its two best scores
    top_groups: int = 1  # a token chooses its experts within this many of them
    scale: float = 1.0  # on the weights of the chosen experts
    keeps_bias: bool = False  # the router has its bias even if nothing moves it
    float32_logits: bool = False  # the router multiplies in float32, whatever the tokens' dtype

    def __post_init__(self) -> None:
        if type(self.top_k) is not int or self.top_k < 1:
            raise ValueError(f"top_k is how many experts a token visits, 1 or more, not {self.top_k!r}.")
        if self.score_function not in ("softmax", "sigmoid"):
            raise ValueError(f"score_function is 'softmax' or 'sigmoid', not {self.score_function!r}.")
        for name in ("balance_loss_coef", "z_loss_coef", "bias_update_rate", "scale"):
            if not (isinstance(value := getattr(self, name), (int, float)) and 0 <= value < math.inf):
                raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}.")
        if not (type(self.groups) is type(self.top_groups) is int and 1 <= self.top_groups <= self.groups):
            raise ValueError(
                f"A token cannot choose within {self.top_groups!r} of {self.groups!r} groups of experts. Both must be "
                "whole numbers from 1, and the first no larger."
            )

    @property
    def has_bias(self) -> bool:
        return self.keeps_bias or self.bias_update_rate > 0

    def check(self, num_experts: int) -> None:
        if self.top_k > num_experts:
            raise ValueError(f"A token cannot visit {self.top_k} of {num_experts} experts. Lower top_k.")
        if num_experts % self.groups:
            raise ValueError(f"{num_experts} experts do not divide into {self.groups} groups. Change either number.")
        if self.top_k > (within := num_experts // self.groups * self.top_groups):
            raise ValueError(
                f"A token cannot visit {self.top_k} experts, since {self.top_groups} of {self.groups} groups have only "
                f"{within}. Let it choose more groups, or fewer experts."
            )

    def scores(self, logits: Tensor) -> Tensor:
        return ops.softmax(logits, -1) if self.score_function == "softmax" else ops.sigmoid(logits)


class Router(WeightedLayer):
    weight: Tensor

    def __init__(self, hidden_size: int, num_experts: int, options: RouterOptions, init: Init, bias_name: str) -> None:
        super().__init__(init)
        self.num_experts, self.options, self.tally, self.bias_name = num_experts, options, Tally(), bias_name
        self.sequence_mesh: DeviceMesh | None = None  # the ranks that hold the other tokens of these sequences
        self.listener: Callable[[tuple[Router, Routed]], None] | None = None  # is told of every forward, replays too
        self.add_parameter("weight", (num_experts, hidden_size))
        if options.has_bias:
            self.register_buffer(bias_name, memory.zeros((num_experts,), "float32", "cpu"))

    def forward(self, tokens: Tensor, sequences: int, counted: Tensor | None) -> tuple[Tensor, Tensor]:
        """For [sequences x length, hidden] tokens, the weights and the numbers of their experts: [tokens, top_k]."""
        operands = tokens, self.weight
        if self.options.float32_logits:
            operands = ops.cast(tokens, "float32"), ops.cast(self.weight, "float32")
        logits = ops.cast(ops.linear(*operands), "float32")
        scores = self.options.scores(logits)
        # Remembered, because a replay that rounds otherwise must not break a near tie the other way.
        choices = remembered(lambda: self._choose(memory.alias(scores)))
        weights = ops.take_along_dim(scores, choices, -1)
        if self.options.normalize:
            weights = weights / (ops.sum(weights, -1, keepdim=True) + TINY)
        if self.options.scale != 1:
            weights = weights * self.options.scale
        logits = logits.reshape((sequences, -1, self.num_experts))
        is_new = not is_replaying() and autograd.backward_id() is None  # the framework's own recompute is not
        if is_new or self.listener:
            routed = Routed(logits, self._count(choices, sequences, counted), counted, [])
            if self.listener:
                self.listener((self, routed))
        if is_new:
            self.tally.note(routed, weights, bool(self.training))
        elif not (is_replaying() or self.tally.was_recorded):
            raise RuntimeError(
                "A reentrant checkpoint hides the router's forward from autograd, so its losses would train nothing. "
                "Pass use_reentrant=False, or use hyper_parallel.checkpoint_wrapper."
            )
        return ops.cast(weights, memory.dtype_name(tokens)), choices

    def _apply(self, function: Any, *args: object, **kwargs: object) -> object:
        """Both frameworks convert a module through this. The bias moves along, but keeps its 32 bits."""
        table = modules.buffer_table(self)
        before = table.get(self.bias_name)
        result = super()._apply(function, *args, **kwargs)  # type: ignore[misc]
        after = table.get(self.bias_name)
        if before is not None and after is not None and memory.dtype_name(after) in HALF_DTYPES:
            kept = after if memory.device_of(before) == "meta" else memory.copy(before, memory.device_of(after))
            table[self.bias_name] = ops.cast(kept, "float32")
        return result

    def _choose(self, scores: Tensor) -> Tensor:
        options = self.options
        biased = scores + getattr(self, self.bias_name) if options.has_bias else scores
        return ops.topk(self._in_best_groups(biased) if options.top_groups < options.groups else biased, options.top_k)[
            1
        ]

    def _in_best_groups(self, scores: Tensor) -> Tensor:
        """Minus infinity for the experts of the other groups: a bias may make any score negative."""
        tokens, groups = scores.shape[0], self.options.groups
        by_group = scores.reshape((tokens * groups, self.num_experts // groups))
        merits = ops.sum(ops.topk(by_group, min(2, by_group.shape[1]))[0], 1).reshape((tokens, groups))
        is_chosen = ops.bincount(ops.topk(merits, self.options.top_groups)[1], groups) > 0
        return ops.where(is_chosen.reshape((tokens * groups, 1)), by_group, -math.inf).reshape(scores.shape)

    def _count(self, choices: Tensor, sequences: int, counted: Tensor | None) -> Tensor:
        experts = self.num_experts
        if counted is None:
            return ops.bincount(choices.reshape((sequences, -1)), experts)
        keys = ops.where(counted.reshape((-1, 1)), choices, experts)  # padding goes to a bin of its own
        return ops.narrow(ops.bincount(keys.reshape((sequences, -1)), experts + 1), 1, 0, experts)
