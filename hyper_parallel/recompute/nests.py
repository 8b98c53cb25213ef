"""Tensors inside arguments and results."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hyper_parallel.platform.api import Platform, Tensor

MAX_DEPTH = 64
_OBJECT_DEPTH = 2


def rebuild(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Copies of the lists, tuples, dicts and dataclasses in `value`, with `change` applied to everything else."""
    if depth > MAX_DEPTH:
        raise ValueError(
            f"The arguments of a recomputed block nest more than {MAX_DEPTH} deep, or contain themselves. Flatten them."
        )
    depth += 1
    if type(value) in (tuple, list):
        return type(value)([rebuild(item, change, depth) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(rebuild(item, change, depth) for item in value)
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = rebuild(item, change, depth)
        return twin
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(record, field.name, rebuild(getattr(value, field.name), change, depth))
        return record
    return change(value)


def tensors_in(platform: Platform, value: Any) -> Iterator[Tensor]:
    """Each tensor in `value` once, looking into containers and a short way into plain objects."""
    seen: set[int] = set()
    stack = [(value, 0)]
    while stack:
        item, objects = stack.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if platform.memory.is_tensor(item):
            yield item
        elif isinstance(item, (tuple, list, Mapping)):
            stack += [(part, objects) for part in (item.values() if isinstance(item, Mapping) else item)]
        elif objects < _OBJECT_DEPTH and not callable(item):
            names = [*getattr(item, "__dict__", ()), *getattr(item, "__slots__", ())]
            stack += [(getattr(item, name, None), objects + 1) for name in names]
