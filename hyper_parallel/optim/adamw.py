"""AdamW as torch defines it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from hyper_parallel.optim.grouped import GroupedOptimizer, Stepped, check_not_negative
from hyper_parallel.platform import Tensor, memory, modules, ops
from hyper_parallel.platform.api.ops import AdamWStep
from hyper_parallel.platform.api.training_state import ADAM_KEYS, REMAINDER
from hyper_parallel.transport.arrays import HALF_DTYPES
from hyper_parallel.transport.wire import Json


class AdamW(GroupedOptimizer):
    """Adam with decoupled weight decay, for plain and sharded parameters of either framework.

    It takes parameters, or groups of them as in torch: `{"params": [...], "weight_decay": 0.0}`. Moments are float32
    even for 16-bit parameters, and so is a remainder that keeps the steps which those would round away. A parameter
    with no gradient is left alone: no decay, and its step is not counted.
    """

    _kind = "adam"

    def __init__(
        self,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _completed(self, group: Json) -> list[Json]:
        self._check(group := {**self.defaults, **group})
        return [group]

    def _check(self, group: Json) -> None:
        check_adamw(group)

    def _state_keys(self, group: Json) -> frozenset[str]:
        return ADAM_KEYS

    def _update(self, stepped: list[list[Stepped]]) -> None:
        for group, own in zip(self.param_groups, stepped):
            step_adamw(group, own)


def check_adamw(group: Json) -> None:
    check_not_negative("AdamW", group, "lr", "eps", "weight_decay")
    betas = group["betas"]
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"AdamW's betas must be two numbers, each at least 0 and under 1, not {betas!r}.")


def step_adamw(group: Json, stepped: list[Stepped]) -> None:
    batches: dict[tuple[int, str], list[Stepped]] = {}
    for parameter, grad, state in stepped:
        batches.setdefault((int(state["step"]) + 1, memory.device_of(parameter)), []).append((parameter, grad, state))
    for (number, _), batch in batches.items():
        parameters, gradients, states = zip(*batch)
        moments = [state["exp_avg"] for state in states], [state["exp_avg_sq"] for state in states]
        exact, (first, second) = list(map(_exact, parameters, states)), group["betas"]
        settings = AdamWStep(number, group["lr"], first, second, group["eps"], group["weight_decay"])
        ops.adamw(exact, gradients, *moments, settings)
        for parameter, values, state in zip(parameters, exact, states):
            state["step"] = number
            if values is not parameter:
                state[REMAINDER] = _round_into(parameter, values)


def _exact(parameter: Tensor, state: Mapping[str, Any]) -> Tensor:
    """A remainder, unlike a float32 copy, stays valid when the user loads other weights."""
    if memory.dtype_name(parameter) not in HALF_DTYPES:
        return parameter
    values = ops.cast(memory.contiguous(parameter), "float32")
    return values + state[REMAINDER] if REMAINDER in state else values


def _round_into(parameter: Tensor, values: Tensor) -> Tensor:
    """Returns what rounding has left out."""
    rounded = ops.cast(values, memory.dtype_name(parameter))
    if memory.is_contiguous(parameter):
        memory.write(parameter, rounded)
    else:
        modules.set_data(parameter, rounded)
    return values - ops.cast(rounded, "float32")
