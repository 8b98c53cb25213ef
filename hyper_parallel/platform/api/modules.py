"""The role that reads and rewires the framework's modules and parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, Literal, Protocol

from hyper_parallel.platform.api.tensor import Module, Shape, T
from hyper_parallel.transport.arrays import Array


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
    # What a layer casts its operands to before it returns float32. Mixed precision may set that after a plan.
    product_dtype: Callable[[Module], str | None] | None = None


class Modules(Protocol[T]):
    @property
    def base(self) -> type:
        """`nn.Module` or `nn.Cell`."""

    @property
    def forward_name(self) -> str:
        """The method that calling a module runs: "forward" or "construct"."""

    @property
    def call_name(self) -> str:
        """The method of `base` that runs a module's hooks and its forward [autograd.call-recorded]."""

    def children(self, module: Module) -> Iterator[tuple[str, Module]]: ...

    def child_table(self, module: Module) -> dict[str, Module | None]:
        """The live dict behind `children`."""

    def parameter_table(self, module: Module, replacement: dict[str, T | None] | None = None) -> dict[str, T | None]:
        """The live table of a module's own parameters, after replacing it if asked to."""

    def buffer_table(self, module: Module) -> dict[str, T | None]:
        """The live table of a module's own buffers."""

    def transient_buffers(self, module: Module) -> Collection[str]:
        """The names of the buffers that are left out of its state dict."""

    def statistics(self, module: Module) -> Collection[str]:
        """The names of a native norm's running statistics. MindSpore keeps them among the parameters."""

    def state_tables(self, module: Module) -> Sequence[dict[str, T | None]]:
        """The live tables in which a module keeps state such as running statistics."""

    def portable_key(self, module: Module, key: str) -> str:
        """torch's name for a tensor of one of the framework's own layers: "weight" for "gamma"."""

    def facts(self, module: Module) -> LayerFacts[T] | None:
        """None unless the module is one of the framework's linear, embedding or dropout layers."""

    def has_hooks(self, module: Module) -> bool:
        """Whether a hook of its own would see its arguments, its results or their gradients."""

    def set_training(self, module: Module, is_training: bool) -> None:
        """Switch the framework's own dropout and norms, in a module and all below it."""

    def lazy_parameter(self, shape: Shape, dtype: str, draw: Callable[[], Array]) -> tuple[T, bool]:
        """A parameter that costs no memory under `deferred_parameters`, and whether `draw` is its initializer.

        If not, the caller must write its values.
        """

    def new_parameter(self, data: T, requires_grad: bool = True) -> T:
        """A leaf that the framework's optimizers move [leaf.optimizable]. It may keep `data`'s memory."""

    def set_requires_grad(self, parameter: T, requires_grad: bool) -> None: ...

    def reshaped_parameter(self, parameter: T, data: T) -> T:
        """The parameter that holds `data`, of any shape, in place of this one [leaf.optimizable].

        It is the same object where the framework allows. Otherwise the old one raises if it is ever trained.
        """

    def set_data(self, parameter: T, data: T) -> None:
        """Point a parameter, deferred or not, at contiguous memory of its own shape [leaf.stable-identity]."""

    def deferred_parameters(self) -> AbstractContextManager[object]:
        """Inside, new modules allocate no parameters. Their buffers are real."""

    def initial_value(self, parameter: T, device: str = "cpu", among: Sequence[T] = ()) -> T | None:
        """The whole values that building it eagerly would give a deferred parameter, or None if it carries none.

        They may be made on `device`. Those `among` which it is filled may draw in the order that they were built in.
        A `ValueError` says why the values cannot be had.
        """

    def saveable(self, state: dict[str, T], originals: Mapping[str, T]) -> dict[str, T]:
        """The same keys and whole copies, such that the framework's own saving writes a file for their `originals`."""

    @property
    def stores_gradients(self) -> bool:
        """Whether backward leaves gradients on parameters. If not, `grad` is always None."""

    def grad(self, parameter: T) -> T | None: ...

    def set_grad(self, parameter: T, grad: T | None) -> None:
        """Does nothing unless `stores_gradients`."""
