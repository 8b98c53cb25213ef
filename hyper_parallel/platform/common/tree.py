"""Finds the tensors in nested arguments and results."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from hyper_parallel.platform.api import Memory, T

MOST_LEVELS = 64


def map_tensors(memory: Memory[T], function: Callable[[T], Any], value: Any, level: int = 0) -> Any:
    """`value` with `function` applied to each tensor in its tuples, lists, dicts and dataclasses.

    A container in which nothing changed is returned itself, so a callee can still fill its caller's list.
    """
    if memory.is_tensor(value):
        return function(value)
    items: dict[Any, Any]
    if isinstance(value, dict):
        items = value
    elif isinstance(value, (tuple, list)):
        items = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        return value
    if level >= MOST_LEVELS:
        raise ValueError(f"An argument or result is nested over {MOST_LEVELS} levels deep, or contains itself.")
    mapped = {key: map_tensors(memory, function, item, level + 1) for key, item in items.items()}
    changed = {key: item for key, item in mapped.items() if item is not items[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return value._make(mapped.values()) if hasattr(value, "_make") else type(value)(mapped.values())
    result = copy.copy(value)
    for key, item in changed.items():
        if isinstance(result, (dict, list)):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result
