"""The role that reads and rewires the framework's modules and parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from hyper_parallel.platform.api.tensor import Module, T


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

    def parameter_table(self, module: Module, replacement: dict[str, T | None] | None = None) -> dict[str, T | None]:
        """The live table of a module's own parameters, after replacing it if asked to."""

    def buffer_table(self, module: Module) -> dict[str, T | None]:
        """The live table of a module's own buffers."""

    def transient_buffers(self, module: Module) -> Collection[str]:
        """The names of the buffers that are left out of its state dict."""

    def statistics(self, module: Module) -> Collection[str]:
        """The names of a native norm's running statistics. MindSpore keeps them among the parameters."""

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

    def initial_value(self, parameter: T) -> T | None:
        """Run the initializer that a deferred parameter carries, if it has one, at the shape it was made with."""

    @property
    def stores_gradients(self) -> bool:
        """Whether backward leaves gradients on parameters. If not, `grad` is always None."""

    def grad(self, parameter: T) -> T | None: ...

    def set_grad(self, parameter: T, grad: T | None) -> None:
        """Does nothing unless `stores_gradients`."""
