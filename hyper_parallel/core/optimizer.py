"""One way to read, restore and step any optimizer: the framework's own, and ours."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from hyper_parallel.core.grads import backward_stores_gradients
from hyper_parallel.platform import Tensor, autograd, get_platform, modules
from hyper_parallel.platform.api.training_state import OptimizerAccess
from hyper_parallel.platform.common.collectives import zeros_like


class Optimizer(ABC):
    """The base of our optimizers. Checkpoints, the audit and the trainer know them by it, and not by name."""

    @property
    @abstractmethod
    def parameters(self) -> list[Tensor]: ...

    @abstractmethod
    def step(self, grads: Sequence[Tensor | None] | None = None) -> object:
        """`grads` has one entry for each of `parameters`."""

    @abstractmethod
    def _access(self) -> OptimizerAccess[Tensor]: ...


def optimizer_access(optimizer: object) -> OptimizerAccess[Tensor]:
    platform = get_platform()
    if (
        access := optimizer._access()
        if isinstance(optimizer, Optimizer)
        else platform.training_state.optimizer(optimizer)
    ):
        return access
    raise TypeError(
        f"Expected a {platform.name} optimizer, hyper_parallel.AdamW or Muon, or a list of them, not "
        f"{type(optimizer).__module__}.{type(optimizer).__name__}."
    )


def step_optimizer(optimizer: Any, parameters: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    """Update from these gradients, whatever the order of the optimizer's parameters."""
    by_id = dict(zip(map(id, parameters), grads))
    if isinstance(optimizer, Optimizer):
        optimizer.step([by_id.get(id(p)) for p in optimizer.parameters])
    elif backward_stores_gradients():
        for parameter, grad in zip(parameters, grads):
            modules.set_grad(parameter, grad)
        optimizer.step()
        for parameter in parameters:
            modules.set_grad(parameter, None)
    else:
        with autograd.no_grad():  # some of them do nothing while ops are recorded
            optimizer(
                tuple(zeros_like(p) if (grad := by_id.get(id(p))) is None else grad for p in optimizer.parameters)
            )
