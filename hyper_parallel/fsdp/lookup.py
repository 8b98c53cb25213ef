"""A module's table of parameters, and its own tuples, lists and dicts of them: a lookup may gather.

Where a shard is a new object, such a container would go on holding the original: MindSpore's LSTM computes from a
ParameterTuple.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NoReturn

from hyper_parallel.fsdp.param import FSDPParam, fsdp_param_of
from hyper_parallel.fsdp.param_group import group_of
from hyper_parallel.fsdp.state import look_up
from hyper_parallel.platform import Module, Tensor, memory, modules

_DEEPEST = 3


class GatheringTable(dict[str, "Tensor | None"]):
    """An open unit shadows these names in the module's `__dict__`. This covers the rest: a recompute inside a unit,
    or a parent that reads `self.embed.weight`."""

    def __init__(self, table: dict[str, Tensor | None]) -> None:
        super().__init__(table)
        self.sharded: dict[str, FSDPParam] = {}

    def add(self, name: str, parameter: FSDPParam) -> None:
        super().__setitem__(name, parameter.shard)
        self.sharded[name] = parameter

    def __getitem__(self, name: str) -> Tensor | None:
        parameter = self.sharded.get(name)
        return super().__getitem__(name) if parameter is None else look_up(parameter)

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        if name in self.sharded and value is not self.sharded[name].shard:
            self._refuse(name)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        if name in self.sharded:
            self._refuse(name)
        super().__delitem__(name)

    def __reduce_ex__(self, protocol: object) -> Any:
        group_of(next(iter(self.sharded.values()))).__reduce__()

    def _refuse(self, name: str) -> NoReturn:
        parameter = self.sharded[name]
        raise RuntimeError(
            f"'{parameter.name}' of {parameter.options.label} is sharded, so it cannot be replaced or removed. Tie, "
            "reparametrise or swap parameters before fully_shard, and set their values with load_state_dict."
        )


def follow_shards(module: Module) -> None:
    state = vars(module)
    tables = modules.parameter_table(module), modules.buffer_table(module)
    for name, value in list(state.items()):
        if not any(value is table for table in tables) and _holds_original(value, _DEEPEST):
            state[name] = _following(value, _DEEPEST)


def _sharded(value: object) -> FSDPParam | None:
    return fsdp_param_of(value) if memory.is_tensor(value) else None


def _stored(container: Any) -> list[object]:
    """Without looking anything up."""
    if isinstance(container, dict):
        return list(dict.values(container))
    return list(list.__iter__(container) if isinstance(container, list) else tuple.__iter__(container))


def _holds_original(value: object, depth: int) -> bool:
    if isinstance(value, (tuple, list, dict)):
        return depth > 0 and any(_holds_original(item, depth - 1) for item in _stored(value))
    parameter = _sharded(value)
    return parameter is not None and parameter.shard is not value


def _following(value: object, depth: int) -> object:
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


def _current(item: object) -> object:
    parameter = _sharded(item)
    return item if parameter is None else look_up(parameter)


class _Gathering:
    def __getitem__(self, key: object) -> object:
        found = super().__getitem__(key)  # type: ignore[misc]
        return type(found)(map(_current, found)) if isinstance(key, slice) else _current(found)


class _GatheringSequence(_Gathering):
    def __iter__(self) -> Iterator[object]:
        return map(_current, _stored(self))


class _GatheringDict(_Gathering):
    def get(self: Any, key: Any, default: object = None) -> Any:
        return _current(dict.get(self, key, default))

    def values(self: Any) -> list[object]:
        return [self[key] for key in self]

    def items(self: Any) -> list[tuple[object, object]]:
        return [(key, self[key]) for key in self]


@functools.cache
def _gathering_class(base: type) -> type:
    if issubclass(base, _Gathering):
        return base
    return type(base.__name__, (_GatheringDict if issubclass(base, dict) else _GatheringSequence, base), {})
