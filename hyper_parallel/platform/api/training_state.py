"""The role that reads and restores the state of native optimizers, schedulers and random generators."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, Protocol

from hyper_parallel.platform.api.tensor import Module, T

ADAM_KEYS = frozenset({"exp_avg", "exp_avg_sq"})


class ParameterState(Generic[T]):
    """What an optimizer keeps for one parameter. Adam and SGD use torch's keys on both frameworks."""

    def __init__(self, tensors: Mapping[str, T] | None = None, scalars: Mapping[str, float] | None = None) -> None:
        self.tensors, self.scalars = dict(tensors or {}), dict(scalars or {})


class GroupInfo(NamedTuple):
    options: dict[str, Any]  # numbers, or tuples of them: "lr", "betas" and so on
    tensor_keys: frozenset[str] | None  # the tensors that a step needs for each parameter, if known


class OptimizerAccess(Protocol[T]):
    @property
    def kind(self) -> str:
        """State moves between optimizers of one kind: "adam", "sgd", or the full name of any other class."""

    def groups(self) -> list[tuple[list[T], GroupInfo]]: ...

    def set_options(self, group: int, options: Mapping[str, Any]) -> None: ...

    def state(self, parameter: T) -> ParameterState[T]:
        """The live tensors, not copies. It is empty where the optimizer has made none yet."""

    def state_dtype(self, parameter: T) -> str | None:
        """The dtype of floating-point state for this parameter, or None to keep the one that was saved."""

    def restore(self, states: list[tuple[T, ParameterState[T]]]) -> None:
        """Take these states, of parameters of this optimizer. One with no tensors starts afresh."""


class TrainingState(Protocol[T]):
    def optimizer(self, optimizer: object) -> OptimizerAccess[T] | None:
        """None unless it is one of the framework's optimizers."""

    def scheduler_state(self, scheduler: object) -> dict[str, Any] | None:
        """Plain values under torch's keys, without those kept per parameter group. None unless it is native."""

    def restore_scheduler(self, scheduler: object, state: Mapping[str, Any]) -> None:
        """Take the keys that it knows, after its optimizer's options were restored."""

    def random_state(self, device_type: str) -> bytes:
        """The state of the default generator of this rank's device."""

    def set_random_state(self, device_type: str, state: bytes) -> None: ...

    def persistent_buffers(self, module: Module) -> list[str]:
        """The keys of a module's own buffers that belong in a checkpoint."""

    def portable_key(self, module: Module, key: str) -> str:
        """torch's name for a tensor of one of the framework's own layers: "weight" for "gamma"."""
