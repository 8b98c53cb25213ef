"""An operation that a backend has intercepted, and who asked for it.

The frameworks pass nothing about the caller, so it is read from the stack.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from hyper_parallel.platform import autograd
from hyper_parallel.platform.api.guards import Caller
from hyper_parallel.platform.common.tree import tree_map

_FORWARDS = ("forward", "construct", "_call_impl")


class Callers(dict[str, "Caller | None"]):
    """By a module's name. The first matching prefix counts, and None stands for code that only passes a call on."""

    def __init__(self, prefixes: dict[str, Caller | None]) -> None:
        self._prefixes = {"hyper_parallel.": Caller.AWARE, **prefixes}

    def __missing__(self, name: str) -> Caller | None:
        self[name] = next((kind for start, kind in self._prefixes.items() if name.startswith(start)), Caller.USER)
        return self[name]

    def at(self, frame: FrameType | None) -> Caller:
        while frame and (caller := self[frame.f_globals.get("__name__") or ""]) is None:
            frame = frame.f_back
        return caller if frame and caller else Caller.USER


class Intercepted:
    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        frame: FrameType | None,
        caller: Caller,
        within: str | None = None,
    ) -> None:
        self.name, self.args, self.kwargs, self.caller = name, args, kwargs, caller
        self.within, self._function, self._frame = within, function, frame

    def run(self, substitute: Callable[[Any], Any] | None = None) -> object:
        args, kwargs = tree_map(substitute, (self.args, self.kwargs)) if substitute else (self.args, self.kwargs)
        return self._function(*args, **kwargs)

    def is_in_module(self, flag: str) -> bool:
        running = (each.f_locals.get("self") for each in stack(self._frame) if each.f_code.co_name in _FORWARDS)
        return any(flag in getattr(module, "__dict__", ()) for module in running) or autograd.backward_id() is not None

    def is_within(self, function: str) -> bool:
        return any(each.f_code.co_name == function for each in itertools.islice(stack(self._frame), 8))


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
