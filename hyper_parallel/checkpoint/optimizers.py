"""Finds the optimizer, and the group in it, that trains each tensor of a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from hyper_parallel.checkpoint.holdings import Held
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor
from hyper_parallel.platform.api.training_state import (
    ADAM_KEYS,
    GroupInfo,
    OptimizerAccess,
    ParameterState,
    numeric_options,
)

_DORMANT = "_hyper_parallel_dormant_state"


class Seat(NamedTuple):
    optimizer: OptimizerAccess[Tensor]
    group: int
    info: GroupInfo


class Dormant(NamedTuple):
    """The loaded state of a frozen weight that no optimizer has. The next save passes it on."""

    kind: str
    options: dict[str, Any]
    state: ParameterState[Tensor]


def dormant_state(parameter: Tensor) -> Dormant | None:
    dormant: Dormant | None = vars(parameter).get(_DORMANT)
    return dormant


def set_dormant_state(parameter: Tensor, dormant: Dormant | None) -> None:
    vars(parameter).pop(_DORMANT, None)
    if dormant:
        vars(parameter)[_DORMANT] = dormant


def as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]


def seats_of(optimizers: Any, held: list[Held]) -> dict[int, Seat]:
    """By the id of each parameter that is in an optimizer."""
    names = {id(one.tensor): one.name for one in held}
    seats: dict[int, Seat] = {}
    for optimizer in as_list(optimizers):
        access = _access(optimizer)
        for group, (parameters, info) in enumerate(access.groups()):
            for parameter in parameters:
                if id(parameter) not in names:
                    raise ValueError(
                        f"{type(optimizer).__name__} trains a parameter of shape {tuple(parameter.shape)} that is not "
                        "in the model. Pass all modules that it trains, and build it after sharding them."
                    )
                if seats.setdefault(id(parameter), Seat(access, group, info))[:2] != (access, group):
                    raise ValueError(f"'{names[id(parameter)]}' is in two optimizers or groups. Put it in one.")
    return seats


def _access(optimizer: Any) -> OptimizerAccess[Tensor]:
    if native := get_platform().training_state.optimizer(optimizer):
        return native
    # By name, as the optim package may not be imported from here.
    if any(cls.__name__ == "AdamW" and cls.__module__.startswith("hyper_parallel.") for cls in type(optimizer).__mro__):
        return _OwnAdamW(optimizer)
    raise TypeError(
        f"Expected a {get_platform().name} optimizer, hyper_parallel.AdamW or a list of them, not "
        f"{type(optimizer).__module__}.{type(optimizer).__name__}."
    )


class _OwnAdamW:
    kind = "adam"

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._memory = optimizer, get_platform().memory

    def groups(self) -> list[tuple[list[Tensor], GroupInfo]]:
        return [
            (list(group["params"]), GroupInfo(numeric_options(group, self._memory.is_tensor), ADAM_KEYS))
            for group in self._optimizer.param_groups
        ]

    def set_options(self, group: int, options: Mapping[str, Any]) -> None:
        self._optimizer.param_groups[group].update(options)

    def state(self, parameter: Tensor) -> ParameterState[Tensor]:
        state = dict(self._optimizer.state.get(id(parameter), {}))
        scalars = {"step": float(state.pop("step"))} if state else {}
        return ParameterState(state, scalars)

    def state_dtype(self, parameter: Tensor) -> str | None:
        return "float64" if self._memory.dtype_name(parameter) == "float64" else "float32"

    def restore(self, states: list[tuple[Tensor, ParameterState[Tensor]]]) -> None:
        for parameter, state in states:
            self._optimizer.state.pop(id(parameter), None)
            if state.tensors:
                self._optimizer.state[id(parameter)] = {"step": int(state.scalars.get("step", 0)), **state.tensors}
