"""Checks on arguments. A bad index here would write into another rank's memory."""

from __future__ import annotations

import operator

from hyper_parallel.transport.signals import HIGHEST, LOWEST


def within(value: int, lowest: int, highest: int, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a whole number, not {value!r}.") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{what} must be from {lowest} to {highest}, not {number}.")
    return number


def rank_in(rank: int, size: int) -> int:
    return within(rank, 0, size - 1, "The rank (a position in the mesh)")


def signal_value(value: int) -> int:
    return within(value, LOWEST, HIGHEST, "A signal's value")
