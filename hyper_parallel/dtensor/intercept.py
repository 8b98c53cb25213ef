"""Puts code around a module's forward, inside its hooks and inside any later sharding."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Module

# (module, the forward that it replaces, *args, **kwargs). It must reach the module through its first argument only,
# because a deep copy of the module shares it.
Around = Callable[..., Any]

_AROUNDS = "_hyper_parallel_arounds"


def intercept(module: Module, around: Around) -> None:
    """Run `around` in place of the module's forward. One added later runs outside those added before it."""
    state = vars(module)
    if _AROUNDS not in state:
        name = forward_name(module)
        if name in state:
            raise TypeError(
                f"This {type(module).__name__} has a `{name}` of its own, set on the object, which would bypass its "
                "parallel style. Apply the plan first."
            )
        base: type = type(module)
        module.__class__ = _intercepting(base, name)
    state[_AROUNDS] = (*state.get(_AROUNDS, ()), around)


def arounds_of(module: Module) -> tuple[Around, ...]:
    arounds: tuple[Around, ...] = vars(module).get(_AROUNDS, ())
    return arounds


def forward_name(module: Module) -> str:
    """Our own layers have a `forward` on every framework."""
    return "forward" if hasattr(type(module), "_plain_class") else get_platform().modules.forward_name


def computes_as(module: Module, origin: type) -> bool:
    """Whether, interception aside, the module's forward is that of `origin` and not that of a subclass."""
    name = forward_name(module)
    function = getattr(type(module), name)
    return isinstance(module, origin) and getattr(function, "intercepted", function) is getattr(origin, name)


@functools.cache
def _intercepting(base: type, name: str) -> type:
    inner = getattr(base, name)

    @functools.wraps(inner)
    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(inner, self)  # torch.compile would take a bound method for this one, by its name
        for around in vars(self)[_AROUNDS]:
            call = functools.partial(around, self, call)
        return call(*args, **kwargs)

    vars(forward)["intercepted"] = inner
    return type(base.__name__, (base,), {name: forward, "__module__": base.__module__, "__doc__": base.__doc__})
