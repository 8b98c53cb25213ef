"""The role that stops the framework's own tools from taking a shard for the whole."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from hyper_parallel.platform.api.tensor import Module, Shape, T


class Layouts(Protocol[T]):
    """What shared code knows about split parameters. To a backend, a layout is opaque."""

    def of(self, parameter: T) -> object:
        """None if the parameter is not split."""

    def shape(self, layout: Any) -> Shape: ...

    def place(self, layout: Any) -> str:
        """Equal on the ranks that hold the same part."""

    def gather(self, stored: T, layout: Any) -> T: ...

    def cut(self, whole: T, layout: Any, like: T) -> T: ...

    def load(self, parameter: T, whole: T, layout: Any) -> None: ...

    def norms(self, local: Sequence[T], layouts: Sequence[Any], order: float) -> list[T]:
        """The norms of whole tensors, from those of this rank's parts."""

    def any(self, flag: T, layouts: Sequence[Any]) -> T: ...

    def before_step(self, parameters: Callable[[], Sequence[T]]) -> None:
        """Raises if an optimizer must not step now."""


class StateDictHooks(Protocol[T]):
    """Looks after the sharded parameters of one module, by their names in it."""

    def parameters(self) -> dict[str, T]: ...

    def hidden(self) -> AbstractContextManager[None]:
        """Inside, the module's table shows None for them."""

    def state(self, name: str) -> object: ...

    def load(self, name: str, value: object) -> None:
        """Raises ValueError if the value does not fit."""

    def replace(self, name: str, data: T, is_empty: bool) -> None:
        """Take the converted values of a shard, or just their dtype if they are yet to be initialised."""


class Guards(Protocol[T]):
    """The framework's own tools act on the whole of a shard, or raise [leaf.guarded]."""

    def install(self, layouts: Layouts[T]) -> None:
        """Called once, before the others. From then on, optimizers that are not elementwise refuse shards."""

    def guard_module(self, module: Module, keeper: StateDictHooks[T]) -> None:
        """Send the module's `state_dict`, `load_state_dict` and conversions through `keeper`."""

    def is_compiled_whole(self, module: Module) -> bool:
        """Whether its forward runs as a graph that would take gathered weights for constants."""

    def guard_entry(self, wrapper: Callable[..., Any]) -> None:
        """Make such a compiler raise on this wrapper of a forward, and not look through it."""

    def refresh(self, module: Module) -> None:
        """Update any list of a module's parameters that the framework made before they were sharded."""

    def take_gradient_hooks(self, parameter: T) -> Collection[Callable[[T], T | None]]:
        """The hooks on a parameter that is about to be sharded. They will not run on its shard."""

    def watch_gradient(self, parameter: T, hook: Callable[[T | None], T | None]) -> None:
        """Call `hook` with the sum of the gradients that a backward brings to a leaf. It may return another."""

    def mark_gradients(self, parameters: Sequence[T]) -> None:
        """Make the framework's norms and overflow check of their stored gradients cover all ranks."""

    def begin_main_grad(self, parameter: T) -> Callable[[T], None]:
        """Call it before a backward stores a gradient. After it, the result adds a float32 one to `main_grad`."""

    def act_whole(self, parameter: T, is_on: bool) -> bool:
        """Switch whether a split parameter shows its whole shape and takes whole values. Returns whether it did."""
