"""The modules whose forwards are running. A plan knows only the module that it was given, and not those around it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from hyper_parallel.core.wrap import Args, Kwargs, Method, forward_name
from hyper_parallel.platform import Module, modules
from hyper_parallel.platform.common.walk import named_modules

_CALLS = ("__call__", "_call_impl", "forward", "construct")  # the methods through which a module runs


class RunningCall(NamedTuple):
    """With its arguments as they are by now."""

    forward: Method
    args: Args
    kwargs: Kwargs


def outermost(module: Module) -> Module:
    """The outermost running module that contains this one, or else itself."""
    for frame in _frames():
        caller = frame.f_locals.get("self") if frame.f_code.co_name in _CALLS else None
        if isinstance(caller, modules.base) and any(module is inner for _, inner in named_modules(modules, caller)):
            module = caller
    return module


class _Token:
    pass


def outermost_call() -> object:
    """The same object throughout one call of a model. It is kept in that call's frame, which it must not keep alive."""
    calls = [frame for frame in _frames() if frame.f_code.co_name in _CALLS]
    frame = next((each for each in reversed(calls) if isinstance(each.f_locals.get("self"), modules.base)), None)
    return _Token() if frame is None else frame.f_locals.setdefault("_hyper_parallel_call", _Token())


def running_call(module: Module) -> RunningCall | None:
    function = getattr(type(module), forward_name(module))
    function = inspect.unwrap(getattr(function, "unwrapped", function))
    for frame in _frames():
        if frame.f_code is getattr(function, "__code__", None):
            names, more, keywords, values = inspect.getargvalues(frame)
            positional = [values.get(name) for name in names[: frame.f_code.co_argcount]]
            if positional and positional[0] is module:
                named = {name: values.get(name) for name in names[len(positional) :]} | values.get(keywords or "", {})
                return RunningCall(partial(function, module), (*positional[1:], *values.get(more or "", ())), named)
    return None


def is_mentioned(pattern: re.Pattern[str]) -> bool:
    """Whether a running function of the user's, or a function that one of them names, uses such a name."""
    for frame in _frames():
        if not _is_ours(frame.f_globals):
            named = [each for each in map(frame.f_globals.get, frame.f_code.co_names) if type(each) is FunctionType]
            codes = frame.f_code, *(function.__code__ for function in named if not _is_ours(function.__globals__))
            if any(_mentions(code, pattern) for code in codes):
                return True
    return False


def _is_ours(namespace: dict[str, object]) -> bool:
    return str(namespace.get("__name__")).startswith("hyper_parallel.")


@lru_cache(1024)
def _mentions(code: CodeType, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.search, code.co_names))


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
