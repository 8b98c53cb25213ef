"""A shard's `shape` is local, but its indices are the whole's. So a length remembers what it is in the whole.

Then `bias[n // 4 : n // 2]`, with `n = bias.size(0)`, means what it does in one process.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any


class LocalSize(int):
    whole: int

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def paired(own: Any, whole: Any) -> Any:
    """A length or a shape of this rank's part, given the whole's."""
    if isinstance(own, tuple):
        return type(own)(map(paired, own, whole)) if len(own) == len(whole) else own
    if type(own) is not int or type(whole) is not int or own == whole:
        return own
    size = LocalSize(own)
    size.whole = whole
    return size


def in_the_whole(value: Any) -> Any:
    """An argument, with each length as it is in the whole."""
    if isinstance(value, slice):
        return slice(*map(in_the_whole, (value.start, value.stop, value.step)))
    if isinstance(value, (tuple, list)) and any(isinstance(item, (LocalSize, slice, tuple)) for item in value):
        return (list if isinstance(value, list) else tuple)(map(in_the_whole, value))
    return value.whole if isinstance(value, LocalSize) else value


def _method(operation: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: LocalSize, *others: Any) -> Any:
        if not all(isinstance(other, int) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        own = operation(*map(int, operands))
        try:
            return paired(own, operation(*map(in_the_whole, operands)))
        except ZeroDivisionError:
            return own

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod", "neg"):
    for _side in ("", "r")[: 1 + (_name != "neg")]:
        setattr(LocalSize, f"__{_side}{_name}__", _method(getattr(operator, _name), bool(_side)))
