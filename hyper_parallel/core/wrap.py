"""Puts code around a module's methods. From the outside in, a call passes through:

    what `parallelize` does with whole rows, FSDP, the module's hooks, recompute, FSDP again (for a replay, or a direct
    call of forward), the record of a plan's cuts, the styles, a kernel or the compiler, forward.

That order does not depend on the order in which they were applied. Recompute promises to keep a module's class, so it
sits on the object. The others sit in a subclass, since MindSpore's tools take only real methods.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from enum import IntEnum, auto
from functools import partial
from typing import Any, TypeAlias

from hyper_parallel.platform import Module, guards, modules

Method: TypeAlias = Callable[..., Any]
Args: TypeAlias = tuple[object, ...]
Kwargs: TypeAlias = dict[str, object]
# (module, the call that it replaces, *args, **kwargs). It must reach the module through its first argument only,
# because a deep copy of the module may share it.
Wrapper: TypeAlias = Callable[..., Any]

_IN_CLASS, _ON_OBJECT = "_hyper_parallel_wrappers", "_hyper_parallel_methods"


class WrapSlot(IntEnum):
    """From the inside out."""

    KERNEL = auto()  # computes the same as forward, in its place
    STYLE = auto()
    PLAN = auto()
    FSDP = auto()
    RECOMPUTE = auto()
    CALL = auto()


def wrap_forward(module: Module, wrapper: Wrapper, slot: WrapSlot = WrapSlot.STYLE) -> None:
    """Run `wrapper` in place of the module's forward. A style runs outside those that were added before it."""
    name = forward_name(module)
    if slot is WrapSlot.STYLE and name in vars(module):
        raise TypeError(
            f"This {type(module).__name__} has a `{name}` of its own, set on the object, which would bypass its "
            "parallel style. Apply the plan first."
        )
    # A forward on the object, such as auto_mixed_precision sets, hides that of the class.
    if slot is WrapSlot.RECOMPUTE or isinstance(vars(module).get(name), types.MethodType):
        wrap_method(module, name, wrapper, slot)
    if slot is not WrapSlot.RECOMPUTE:
        _wrap_in_class(module, name, wrapper, slot)
    if slot is WrapSlot.FSDP:  # so that the module's own hooks see full weights
        _wrap_in_class(module, modules.call_name, wrapper, slot)


def wrap_call(module: Module, wrapper: Wrapper) -> None:
    """Run `wrapper` once around all else, whether the module or its forward is called."""
    once = _Once(wrapper)
    for name in (forward_name(module), modules.call_name):
        _wrap_in_class(module, name, once, WrapSlot.CALL)


class _Once:
    def __init__(self, wrapper: Wrapper) -> None:
        self._wrapper, self._is_inside = wrapper, False

    def __call__(self, module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
        if self._is_inside:
            return call(*args, **kwargs)
        self._is_inside = True
        try:
            return self._wrapper(module, call, *args, **kwargs)
        finally:
            self._is_inside = False


def wrap_method(module: Module, name: str, wrapper: Wrapper | None, slot: WrapSlot = WrapSlot.STYLE) -> None:
    """Set the one wrapper that any method has in this slot, on the object. None takes it off."""
    state, key = vars(module), (name, slot)
    methods = state.get(_ON_OBJECT, {})
    if wrapper is not None and key not in methods:
        state[name] = method = _Method(module, name, slot)
        methods = state[_ON_OBJECT] = {**methods, key: method}
        if slot is WrapSlot.FSDP and isinstance(method.own, types.MethodType):
            guards.guard_entry(function := method.__func__)
            state[name] = types.MethodType(function, module)
    if method := methods.get(key):
        method.wrapper = wrapper
        if wrapper is None and state.get(name) is method:  # otherwise a later wrapper calls it
            del methods[key], state[name]
            state.update({name: method.own} if method.own else {})


def wrappers_of(module: Module, slot: WrapSlot = WrapSlot.STYLE) -> list[Wrapper]:
    state, name = vars(module), forward_name(module)
    method = state.get(_ON_OBJECT, {}).get((name, slot))
    in_class = [wrapper for place, wrapper in state.get(_IN_CLASS, {}).get(name, ()) if place is slot]
    return [*in_class, method.wrapper] if method and method.wrapper else in_class


def forward_name(module: Module) -> str:
    """Our own layers have a `forward` on every framework."""
    return "forward" if hasattr(type(module), "_plain_class") else modules.forward_name


def computes_as(module: Module, origin: type) -> bool:
    """Whether, styles aside, the module's forward is that of `origin` and not that of a subclass."""
    is_same = isinstance(module, origin) and own_forward(module) is getattr(origin, forward_name(module))
    return is_same and not wrappers_of(module, WrapSlot.FSDP)


def own_forward(module: Module) -> Method:
    """That of its class, without our wrappers."""
    function = getattr(type(module), forward_name(module))
    own: Method = getattr(function, "unwrapped", function)
    return own


def _wrap_in_class(module: Module, name: str, wrapper: Wrapper, slot: WrapSlot) -> None:
    chains = vars(module).get(_IN_CLASS, {})
    if not hasattr(getattr(type(module), name), "unwrapped"):
        base: type = type(module)
        object.__setattr__(module, "__class__", _wrapping(base, name))
    vars(module)[_IN_CLASS] = {**chains, name: sorted((*chains.get(name, ()), (slot, wrapper)), key=lambda p: p[0])}


@functools.cache
def _wrapping(base: type, name: str) -> type:
    @functools.wraps(getattr(base, name))
    def method(self: Module, /, *args: object, **kwargs: object) -> object:
        call = partial(getattr(base, name), self)  # torch.compile would take a bound method for this one, by its name
        for _, wrapper in vars(self).get(_IN_CLASS, {}).get(name, ()):
            call = partial(wrapper, self, call)
        return call(*args, **kwargs)

    vars(method).update(unwrapped=getattr(base, name), wrap=lambda other: _wrapping(other, name))
    guards.guard_entry(method)
    return type(base.__name__, (base,), {name: method, "__module__": base.__module__, "__doc__": base.__doc__})


class _Method:
    """It finds the class's method late, since the class may change."""

    def __init__(self, module: Module, name: str, slot: WrapSlot) -> None:
        self.module, self.__name__, self.slot, self.own = module, name, slot, vars(module).get(name)
        self.wrapper: Wrapper | None = None

    @property
    def __wrapped__(self) -> Method:
        return self.own or partial(getattr(type(self.module), self.__name__), self.module)

    @property
    def __func__(self) -> Method:
        """MindSpore's `auto_mixed_precision` takes a forward apart as if it were a method."""
        key = self.__name__, self.slot
        return lambda module, /, *args, **kwargs: vars(module)[_ON_OBJECT][key](*args, **kwargs)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        call = self.__wrapped__
        return self.wrapper(self.module, call, *args, **kwargs) if self.wrapper else call(*args, **kwargs)
