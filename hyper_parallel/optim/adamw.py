"""AdamW as torch defines it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hyper_parallel.core.grads import clear_gradient, stored_gradients
from hyper_parallel.core.optimizer import Optimizer
from hyper_parallel.core.shards.answers import before_step
from hyper_parallel.platform import Tensor, autograd, get_platform, guards, memory, modules, ops
from hyper_parallel.platform.api.ops import AdamWStep
from hyper_parallel.platform.api.training_state import (
    ADAM_KEYS,
    REMAINDER,
    GroupInfo,
    OptimizerAccess,
    ParameterState,
    numeric_options,
)
from hyper_parallel.transport.arrays import HALF_DTYPES


class AdamW(Optimizer):
    """Adam with decoupled weight decay, for plain and sharded parameters of either framework.

    It takes parameters, or groups of them as in torch: `{"params": [...], "weight_decay": 0.0}`. Moments are float32
    even for 16-bit parameters, and so is a remainder that keeps the steps which those would round away. A parameter
    with no gradient is left alone: no decay, and its step is not counted.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        self.defaults: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[int, dict[str, Any]] = {}  # by id(parameter): "step", "exp_avg" and "exp_avg_sq"
        given: list[Any] = [parameters] if memory.is_tensor(parameters) else list(parameters)
        if not given:
            raise ValueError("AdamW got no parameters. Pass the model's, and not an iterator that is used up.")
        for group in given if isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    @property
    def parameters(self) -> list[Tensor]:
        """Those of all groups, in the order that `step` takes their gradients."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        is_tensor = memory.is_tensor
        added = [group["params"]] if is_tensor(group["params"]) else list(group["params"])
        if strays := [type(parameter).__name__ for parameter in added if not is_tensor(parameter)]:
            raise TypeError(f"AdamW takes {get_platform().name} parameters, but got a {strays[0]}.")
        everything = [*self.parameters, *added]
        if len(set(map(id, everything))) != len(everything):
            raise ValueError("AdamW got a parameter twice, so it would take two steps. List a tied weight once.")
        group = {**self.defaults, **group, "params": added}
        _settings(group, 1)
        self.param_groups.append(group)

    def step(self, grads: Sequence[Tensor | None] | None = None) -> None:
        """Update from `grads` if given, else from each parameter's `main_grad`, else from its `grad`."""
        before_step(self.parameters)
        with guards.unguarded(), autograd.no_grad():
            self._update(self._gradients(grads))

    def _update(self, grads: list[Tensor | None]) -> None:
        pending = iter(grads)
        for group in self.param_groups:
            batches: dict[tuple[int, str], list[tuple[Tensor, Tensor, dict[str, Any]]]] = {}
            for parameter, grad in zip(group["params"], pending):
                if grad is not None:
                    state = self.state.get(id(parameter)) or self._new_state(parameter)
                    key = int(state["step"]) + 1, memory.device_of(parameter)
                    batches.setdefault(key, []).append((parameter, grad, state))
            for (number, _), batch in batches.items():
                parameters, gradients, states = zip(*batch)
                moments = [state["exp_avg"] for state in states], [state["exp_avg_sq"] for state in states]
                exact = list(map(_exact, parameters, states))
                ops.adamw(exact, gradients, *moments, _settings(group, number))
                for parameter, values, state in zip(parameters, exact, states):
                    state["step"] = number
                    if values is not parameter:
                        state[REMAINDER] = _round_into(parameter, values)

    def zero_grad(self) -> None:
        with guards.unguarded():
            for parameter in self.parameters:
                clear_gradient(parameter)

    def _access(self) -> OptimizerAccess[Tensor]:
        return _Access(self)

    def _gradients(self, grads: Sequence[Tensor | None] | None) -> list[Tensor | None]:
        """Checked before anything changes: the kernels trust the shapes."""
        parameters = self.parameters
        if grads is None:
            grads = stored_gradients(parameters, "Pass those that value_and_grad returned: optimizer.step(grads).")
        if len(grads) != len(parameters):
            raise ValueError(
                f"AdamW has {len(parameters)} parameters but got {len(grads)} gradients. Pass one for each of "
                "optimizer.parameters, in that order."
            )
        for index, (parameter, grad) in enumerate(zip(parameters, grads)):
            if grad is None:
                continue
            if memory.device_of(parameter) == "meta":
                raise ValueError(f"Parameter {index} has no memory yet. Call materialize(model) first.")
            state, shape = self.state.get(id(parameter)), memory.alias(parameter).shape
            others = {"gradient": grad, **{key: state[key] for key in ("exp_avg", "exp_avg_sq") if state}}
            for name, other in others.items():
                if other.shape != shape:
                    raise ValueError(
                        f"Parameter {index} has shape {tuple(shape)} but its {name} has "
                        f"{tuple(other.shape)}. Build the optimizer after sharding, and keep its order of parameters."
                    )
        return list(grads)

    def _new_state(self, parameter: Tensor) -> dict[str, Any]:
        dtype = "float64" if memory.dtype_name(parameter) == "float64" else "float32"
        shape = tuple(memory.alias(parameter).shape)
        first, second = (memory.zeros(shape, dtype, memory.device_of(parameter)) for _ in range(2))
        state = self.state[id(parameter)] = {"step": 0, "exp_avg": first, "exp_avg_sq": second}
        return state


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


def _settings(group: Mapping[str, Any], number: int) -> AdamWStep:
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"AdamW's {name} must be a finite number, 0 or more, not {group[name]!r}.")
    betas = group["betas"]
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"AdamW's betas must be two numbers, each at least 0 and under 1, not {betas!r}.")
    return AdamWStep(number, group["lr"], betas[0], betas[1], group["eps"], group["weight_decay"])


class _Access:
    kind = "adam"

    def __init__(self, optimizer: AdamW) -> None:
        self._optimizer = optimizer

    def groups(self) -> list[tuple[list[Tensor], GroupInfo]]:
        return [
            (list(group["params"]), GroupInfo(numeric_options(group, memory.is_tensor), ADAM_KEYS))
            for group in self._optimizer.param_groups
        ]

    def set_options(self, group: int, options: Mapping[str, Any]) -> None:
        self._optimizer.param_groups[group].update(options)

    def state(self, parameter: Tensor) -> ParameterState[Tensor]:
        state = dict(self._optimizer.state.get(id(parameter), {}))
        scalars = {"step": float(state.pop("step"))} if state else {}
        return ParameterState(state, scalars)

    def state_dtype(self, parameter: Tensor) -> str | None:
        return "float64" if memory.dtype_name(parameter) == "float64" else "float32"

    def restore(self, states: list[tuple[Tensor, ParameterState[Tensor]]]) -> None:
        for parameter, state in states:
            self._optimizer.state.pop(id(parameter), None)
            if state.tensors:
                self._optimizer.state[id(parameter)] = {"step": int(state.scalars.get("step", 0)), **state.tensors}
                if memory.dtype_name(parameter) not in HALF_DTYPES:
                    self._optimizer.state[id(parameter)].pop(REMAINDER, None)
