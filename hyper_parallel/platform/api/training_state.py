"""The role that reads and restores the state of native optimizers and schedulers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, Generic, NamedTuple, Protocol

from hyper_parallel.platform.api.tensor import T
from hyper_parallel.transport.wire import Json

ADAM_KEYS = frozenset({"exp_avg", "exp_avg_sq"})
REMAINDER = "remainder"  # what rounding has kept from a 16-bit parameter. Any optimizer can go on without it


class ParameterState(Generic[T]):
    """What an optimizer keeps for one parameter. Adam and SGD use torch's keys on both frameworks."""

    def __init__(self, tensors: Mapping[str, T] | None = None, scalars: Mapping[str, float] | None = None) -> None:
        self.tensors, self.scalars = dict(tensors or {}), dict(scalars or {})


class GroupInfo(NamedTuple):
    options: Json  # numbers, or tuples of them: "lr", "betas" and so on
    tensor_keys: frozenset[str] | None  # the tensors that a step needs for each parameter, if known


class OptimizerAccess(Protocol[T]):
    @property
    def kind(self) -> str:
        """State moves between optimizers of one kind: "adam", "sgd", or the full name of any other class."""

    def groups(self) -> list[tuple[list[T], GroupInfo]]: ...

    def set_options(self, group: int, options: Json) -> None: ...

    def state(self, parameter: T) -> ParameterState[T]:
        """The live tensors, not copies. It is empty where the optimizer has made none yet."""

    def state_dtype(self, parameter: T) -> str | None:
        """The dtype of floating-point state for this parameter, or None to keep the one that was saved."""

    def restore(self, states: list[tuple[T, ParameterState[T]]]) -> None:
        """Take these states, of parameters of this optimizer. One with no tensors starts afresh."""


class TrainingState(Protocol[T]):
    """What is given its saved state goes on as the original does [state.round-trip]."""

    def optimizer(self, optimizer: object) -> OptimizerAccess[T] | None:
        """None unless it is one of the framework's optimizers."""

    def scheduler_state(self, scheduler: object) -> Json | None:
        """Plain values under torch's keys, without those kept per parameter group. None unless it is native."""

    def restore_scheduler(self, scheduler: object, state: Json) -> None:
        """Take the keys that it knows, after its optimizer's options were restored."""


def numeric_options(group: Json, is_tensor: Callable[[object], bool]) -> Json:
    """Numbers and tuples of numbers. Switches such as `fused` say how to compute, and stay as the user set them."""

    def number(value: Any) -> float | None:
        if isinstance(value, bool):
            return None
        if isinstance(value, Integral):
            return int(value)
        return float(value) if isinstance(value, Real) or (is_tensor(value) and value.shape in ((), (1,))) else None

    options: Json = {}
    for key, value in group.items():
        if key != "params":
            several = isinstance(value, (tuple, list))
            numbers = tuple(map(number, value if several else [value]))
            if numbers and None not in numbers:
                options[key] = numbers if several else numbers[0]
    return options
