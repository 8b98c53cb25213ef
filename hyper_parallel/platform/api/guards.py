"""The role that stops the framework's own tools from taking a shard for the whole."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, Protocol, TypeAlias

from hyper_parallel.platform.api.tensor import Module, Shape, T
from hyper_parallel.transport.arrays import Array

# Steps a twin of an optimizer: from its groups' weights, each step's gradients and a seed, to new weights.
Rehearsal: TypeAlias = Callable[[Sequence[Array], Sequence[Sequence[Array | None]], int], Sequence[Array]]


class Caller(Enum):
    USER = auto()
    AWARE = auto()  # knows that it has a shard, as our own code does
    SAVER = auto()  # reads raw memory, and would store it as the whole
    INITIALIZER = auto()  # a tool that reads the shape and then fills or flattens the whole


class Call(Protocol):
    """An intercepted operation. A property is named as it is read, and with a trailing underscore as it is set."""

    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    caller: Caller
    within: str | None  # the framework's function that the caller called, if that could not be intercepted itself

    def run(self, substitute: Callable[[Any], Any] | None = None) -> object:
        """As the framework would, after mapping `substitute` over the tensors in the arguments."""

    def is_in_module(self, flag: str) -> bool:
        """Whether a backward has led to it, or the forward of a module with this attribute."""


class Layouts(Protocol[T]):
    """What shared code knows about split parameters. To a backend, a layout is opaque."""

    def of(self, parameter: T) -> object:
        """None if the parameter is not split."""

    def shape(self, layout: Any) -> Shape: ...

    def place(self, layout: Any) -> str:
        """Equal on the ranks that hold the same part."""

    def gather(self, stored: T, layout: Any) -> T: ...

    def cut(self, whole: T, layout: Any, like: T) -> T: ...

    def dispatch(self, call: Call) -> object:
        """The result of an operation on intercepted tensors. Call it `unguarded`."""

    def mark_gradient(self, grad: T, parameter: T, is_plain: bool = False) -> None:
        """Intercept it if need be. If it `is_plain`, all but its norms and its overflow stay local."""

    def mark_state(self, state: T, parameter: T) -> None:
        """The same for an optimizer's state, which is always plain."""

    def mark_probe(self, grad: T) -> None:
        """Its norms are constants: a shard's cover all ranks, so an optimizer may use them."""

    def norms(self, tensors: Sequence[T], local: Callable[[], Any], order: float | None) -> list[T] | None:
        """The norms of whole gradients, from those of this rank's parts. None if they are no gradients.

        Without an order, it is a norm that parts do not add up to.
        """

    def total_norm(self, parameters: Sequence[T], grads: Sequence[T], order: float) -> T: ...

    def any(self, flag: T, tensors: Sequence[T]) -> T:
        """The largest flag among the ranks and stages that these parameters or gradients are spread over."""

    def warn_of_stages(self, tensors: Sequence[T], tool: str) -> None:
        """If these parameters or gradients are those of one stage, which the tool takes for all."""

    def is_spread(self, parameter: T) -> bool:
        """Whether `any` has other ranks to ask."""

    def refuse_mixing(self, tensor: T, ranks: Collection[int], doing: str) -> None:
        """Raises if some of these ranks hold other parts of it."""

    def check_optimizer(
        self, name: str, key: object, groups: Sequence[Sequence[T]], rehearse: Rehearsal | None
    ) -> None:
        """Raises unless its update is elementwise. `key` stands for its class and options. None says it is not."""

    def before_step(self, parameters: Callable[[], Sequence[T]], check_sync: bool = True) -> None:
        """Raises if an optimizer must not step now."""

    def gathered(self) -> tuple[list[T], int]:
        """The whole weights that modules now compute with, and how often any has been looked up so far."""


class StateDictHooks(Protocol[T]):
    """Looks after the sharded parameters of one module, by their names in it."""

    def parameters(self) -> dict[str, T]: ...

    def hidden(self) -> AbstractContextManager[None]:
        """Inside, the module's table shows None for them."""

    def state(self, name: str, as_whole: bool = False) -> object:
        """A DTensor, or its whole."""

    def load(self, name: str, value: object) -> None:
        """Raises ValueError if the value does not fit."""

    def replace(self, name: str, data: T, is_empty: bool) -> None:
        """Take the converted values of a shard, or just their dtype if they are yet to be initialised."""


class Guards(Protocol[T]):
    """The framework's own tools act on the whole of a shard, or raise [leaf.guarded]."""

    def install(self, layouts: Layouts[T]) -> None:
        """Called once, before the others. From then on, optimizers that are not elementwise refuse shards."""

    def intercept(self, tensor: T, is_on: bool) -> None:
        """Switch whether the framework's operations on this tensor go to `Layouts.dispatch`."""

    def unguarded(self) -> AbstractContextManager[object]:
        """Inside, on this thread, nothing is intercepted."""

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
        """Make the framework's norms and overflow check of their gradients cover all ranks."""

    def begin_main_grad(self, parameter: T) -> Callable[[T], None]:
        """Call it before a backward stores a gradient. After it, the result adds a float32 one to `main_grad`."""

    def act_whole(self, parameter: T, is_on: bool) -> bool:
        """Switch whether an intercepted parameter shows its whole shape, even in arithmetic. Returns whether it did."""
