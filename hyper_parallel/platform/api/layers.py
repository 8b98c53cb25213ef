"""The role that recognises the framework's own layers, and runs custom ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Protocol

from hyper_parallel.platform.api.tensor import Module, T


@dataclass(frozen=True)
class LayerFacts(Generic[T]):
    """Enough about a layer to compute it another way. A linear weight is [out, in], and a table is [ids, features]."""

    kind: Literal["linear", "embedding", "dropout"]
    origin: type  # the class whose forward this describes: a subclass may compute something else
    weight: str = "weight"  # the parameter's name; a linear layer may also have a "bias"
    activation: Callable[[T], T] | None = None  # follows the bias
    mixes_features: bool = False  # the activation is not known to be elementwise
    frozen_row: int | None = None  # the row of a table that gets no gradient
    rate: float = 0.0  # of a dropout
    obstacle: str = ""  # an option that needs the whole weight


class SavingNode(Protocol[T]):
    """A custom layer with one output, whose backward needs tensors from its forward. Neither method is recorded."""

    def forward(self, *inputs: T) -> tuple[T, Sequence[T]]:
        """The output, and the tensors to save."""

    def backward(self, grad: T, saved: Sequence[T]) -> Sequence[T]:
        """One gradient per input."""


class Layers(Protocol[T]):
    def apply_saving(self, node: SavingNode[T], inputs: Sequence[T]) -> T:
        """Run and record a node. The framework holds what it saves, so backward and recompute free that as usual."""

    def facts(self, module: Module) -> LayerFacts[T] | None:
        """None unless the module is one of the framework's linear, embedding or dropout layers."""
