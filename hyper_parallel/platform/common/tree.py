"""Walks nested arguments and results: tuples, lists, dicts and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor

MOST_LEVELS = 64
V = TypeVar("V")


def tree_map(function: Callable[[Any], object], value: V, kind: type | None = None, *, copies: bool = False) -> V:
    """`value` with `function` applied to each tensor, or each instance of `kind`.

    Unless it `copies`, a container in which nothing changed is returned itself, so a callee can fill its caller's list.
    """
    return cast(V, _mapped(function, value, _leaf_test(kind), copies, 0))


def tree_leaves(value: object, kind: type | None = None, *, into_objects: int = 0) -> list[Tensor]:
    """Each tensor, or each instance of `kind`, once and in order. It also looks so many levels `into_objects`."""
    is_leaf, leaves, seen, stack = _leaf_test(kind), [], set(), [(value, into_objects)]
    while stack:
        node, objects = stack.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if is_leaf(node):
            leaves.append(cast(Tensor, node))
        elif (items := node if isinstance(node, Mapping) else _items(node)) is not None:
            stack += reversed([(item, objects) for item in items.values()])
        elif objects and not callable(node):
            names = [*getattr(node, "__dict__", ()), *getattr(node, "__slots__", ())]
            stack += [(getattr(node, name, None), objects - 1) for name in names]
    return leaves


def _mapped(
    function: Callable[[object], object], node: object, is_leaf: Callable[[object], bool], copies: bool, level: int
) -> object:
    if is_leaf(node):
        return function(node)
    if (items := _items(node)) is None:
        return node
    if level >= MOST_LEVELS:
        raise ValueError(
            f"The arguments or results nest more than {MOST_LEVELS} deep, or contain themselves. Flatten them."
        )
    mapped = {key: _mapped(function, item, is_leaf, copies, level + 1) for key, item in items.items()}
    changed = {key: item for key, item in mapped.items() if item is not items[key]}
    if isinstance(node, tuple):
        return getattr(node, "_make", type(node))(mapped.values()) if changed else node
    result = copy.copy(node) if changed or copies else node
    for key, item in changed.items():
        if isinstance(result, (dict, list)):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def _leaf_test(kind: type | None) -> Callable[[object], bool]:
    return get_platform().memory.is_tensor if kind is None else lambda node: isinstance(node, kind)


def _items(node: object) -> dict[Any, object] | None:
    if isinstance(node, dict):
        return node
    if isinstance(node, (tuple, list)):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return None
