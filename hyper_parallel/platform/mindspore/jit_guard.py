"""Refuses a function under `jit` that reads a gathered weight: its graph would keep that as a constant."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from mindspore import Tensor

from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.gradient_owners import parameters_of
from hyper_parallel.platform.mindspore.shards import Shard, holds_a_part, unguarded

# A graph holds their originals. All that shows is whether the function itself names one.
_GRADIENT_TOOLS = {"clip_by_global_norm", "clip_by_norm", "all_finite"}
_shardings = 0
_running: list[_Watch] = []


def install() -> None:
    private.wrap(private.COMPILE, _compile)
    private.wrap(private.TRACE_BEGIN, _begin)
    private.wrap(private.TRACE_END, _end)
    private.wrap(private.BYTECODE_BEGIN, _begin)
    private.wrap(private.BYTECODE_END, _end)


def outdate_graphs() -> None:
    """One that was compiled earlier may hold the parameters that were just replaced."""
    global _shardings
    _shardings += 1


class _Watched(Tensor):
    """The compiler asks each tensor that it comes across whether it is a Parameter, and an op for its fallback."""

    reads = 0

    def _read(self) -> NoReturn:
        _Watched.reads += 1
        raise AttributeError

    __parameter__ = __fallback__ = property(_read)


class _Watch:
    def __init__(self, arguments: object) -> None:
        weights, lookups = Shard.layouts.gathered()
        given = set(map(id, tree_leaves(arguments))) if weights else set()
        self._weights = [weight for weight in weights if type(weight) is Tensor and id(weight) not in given]
        self._before = _Watched.reads, lookups
        for weight in self._weights:
            weight.__class__ = _Watched

    def stop(self) -> bool:
        """Whether a weight was read that is no argument."""
        for weight in self._weights:
            weight.__class__ = Tensor
        return self._before != (_Watched.reads, Shard.layouts.gathered()[1])


def _refuse(function: str) -> NoReturn:
    raise RuntimeError(
        f"{function} is compiled by jit and reads a weight of a sharded Cell, which the graph would keep as a constant "
        "and never train. Remove jit, or pass the weight as an argument."
    )


def _compile(native: Callable[..., str], executor: Any, name: str, *args: object, **kwargs: object) -> str:
    vars(executor)[private.CACHE_KEY] += f".{_shardings}"
    for tool in _GRADIENT_TOOLS.intersection(executor.fn.__code__.co_names):
        if any(parameters_of(arg, tool) for arg in (*args, *kwargs.values()) if isinstance(arg, (tuple, list))):
            raise RuntimeError(
                f"'{name}' is compiled by jit, where {tool} would answer for this rank's shards alone. Call {tool} "
                "before the compiled function."
            )
    _warn_of_shards(name, executor.fn)
    watch = _Watch((args, kwargs))
    try:
        with unguarded:
            phase = native(executor, name, *args, **kwargs)
    finally:
        has_read = watch.stop()
    if has_read:
        private.compiled_phases.discard(phase)
        _refuse(repr(name))
    return phase


def _warn_of_shards(name: str, function: Any) -> None:
    """A graph is not intercepted. All that shows is whether the function itself names a shard."""
    named = [function.__globals__.get(each) for each in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is still empty
            named.append(cell.cell_contents)
    if holds_a_part(each for each in named if isinstance(each, Shard)):
        warnings.warn(
            f"'{name}' is compiled by jit, where a sharded tensor is only this rank's part. Unless the function is "
            "elementwise, remove jit or give it hyper_parallel.full_tensor(parameter).",
            stacklevel=2,
        )


def _begin(native: Callable[..., object], *args: object, **kwargs: object) -> object:
    """The other capture modes run the function between two calls."""
    while _running:  # it has raised, or this one is nested in it
        _running.pop().stop()
    result = native(*args, **kwargs)
    _running.append(_Watch(args))
    return result


def _end(native: Callable[..., object], *args: object, **kwargs: object) -> object:
    has_read = bool(_running) and _running.pop().stop()
    result = native(*args, **kwargs)
    return _refuse("A function") if has_read else result
