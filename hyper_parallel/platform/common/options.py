"""Picks the hyperparameters out of an optimizer's parameter group."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any


def numeric_options(group: Mapping[str, Any], is_tensor: Callable[[object], bool]) -> dict[str, Any]:
    """Numbers and tuples of numbers. Switches such as `fused` say how to compute, and stay as the user set them."""

    def number(value: Any) -> float | None:
        if isinstance(value, bool):
            return None
        if isinstance(value, Integral):
            return int(value)
        return float(value) if isinstance(value, Real) or (is_tensor(value) and value.shape in ((), (1,))) else None

    options: dict[str, Any] = {}
    for key, value in group.items():
        if key != "params":
            several = isinstance(value, (tuple, list))
            numbers = tuple(map(number, value if several else [value]))
            if numbers and None not in numbers:
                options[key] = numbers if several else numbers[0]
    return options
