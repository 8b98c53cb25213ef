"""Finds the optimizer, and the group in it, that trains each tensor of a model."""

from __future__ import annotations

from typing import Any, NamedTuple

from hyper_parallel.checkpoint.holdings import Held
from hyper_parallel.core.optimizer import optimizer_access
from hyper_parallel.platform.api import Tensor
from hyper_parallel.platform.api.training_state import (
    GroupInfo,
    OptimizerAccess,
    ParameterState,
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
        access = optimizer_access(optimizer)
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
