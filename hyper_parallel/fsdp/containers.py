"""Keeps a module's own tuples, lists and dicts of parameters in step with its table.

Where a shard is a new object, they would go on holding the original: MindSpore's LSTM computes from a ParameterTuple.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from hyper_parallel.fsdp.frames import look_up
from hyper_parallel.fsdp.parameter import ShardedParameter, sharded_parameter_of
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Module

_DEEPEST = 3


def follow_shards(module: Module) -> None:
    modules, state = get_platform().modules, vars(module)
    tables = modules.parameter_table(module), modules.buffer_table(module)
    for name, value in list(state.items()):
        if not any(value is table for table in tables) and _holds_original(value, _DEEPEST):
            state[name] = _following(value, _DEEPEST)


def _sharded(value: Any) -> ShardedParameter | None:
    return sharded_parameter_of(value) if get_platform().memory.is_tensor(value) else None


def _stored(container: Any) -> list[Any]:
    """Without looking anything up."""
    if isinstance(container, dict):
        return list(dict.values(container))
    return list(list.__iter__(container) if isinstance(container, list) else tuple.__iter__(container))


def _holds_original(value: Any, depth: int) -> bool:
    if isinstance(value, (tuple, list, dict)):
        return depth > 0 and any(_holds_original(item, depth - 1) for item in _stored(value))
    parameter = _sharded(value)
    return parameter is not None and parameter.shard is not value


def _following(value: Any, depth: int) -> Any:
    if not _holds_original(value, depth):
        return value
    if parameter := _sharded(value):
        return parameter.shard
    base: type = type(value)
    items, kind = [_following(item, depth - 1) for item in _stored(value)], _gathering_class(base)
    if isinstance(value, tuple):
        return tuple.__new__(kind, items)
    following = kind()
    following.update(zip(value, items)) if isinstance(value, dict) else following.extend(items)
    return following


def _current(item: Any) -> Any:
    parameter = _sharded(item)
    return item if parameter is None else look_up(parameter)


class _Gathering:
    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)  # type: ignore[misc]
        return type(found)(map(_current, found)) if isinstance(key, slice) else _current(found)


class _GatheringSequence(_Gathering):
    def __iter__(self) -> Iterator[Any]:
        return map(_current, _stored(self))


class _GatheringDict(_Gathering):
    def get(self: Any, key: Any, default: Any = None) -> Any:
        return _current(dict.get(self, key, default))

    def values(self: Any) -> list[Any]:
        return [self[key] for key in self]

    def items(self: Any) -> list[tuple[Any, Any]]:
        return [(key, self[key]) for key in self]


@functools.cache
def _gathering_class(base: type) -> type:
    if issubclass(base, _Gathering):
        return base
    return type(base.__name__, (_GatheringDict if issubclass(base, dict) else _GatheringSequence, base), {})
