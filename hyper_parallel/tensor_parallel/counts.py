"""Finds the numbers in a block that its user has divided by the ranks, as in `attention.n_heads //= 2`."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hyper_parallel.platform import Group, Module, memory
from hyper_parallel.platform.common.collectives import gathered_numbers
from hyper_parallel.tensor_parallel.regions import SplitLinear, ends_of
from hyper_parallel.tensor_parallel.trial import Count

_AS_PLANNED = "_hyper_parallel_counts"  # on a module: its numbers when a plan first reached it
_MOST_COUNTS, _MOST_READINGS = 32, 64


def note_counts(module: Module) -> None:
    vars(module).setdefault(_AS_PLANNED, _numbers(vars(module)))


def readings(members: Sequence[Module], group: Group, doing: str) -> Iterator[Sequence[Count]]:
    """The ways in which the block may have been before it was split. The first leaves it as it is."""
    yield ()
    own = _suspects(members, group.size)
    # A number such as the rank may look divided on one rank only, and all must try the same.
    table = gathered_numbers(group, np.array([*own, *[-1] * _MOST_COUNTS][:_MOST_COUNTS], np.int64), doing)
    counts = [count for tag, count in own.items() if all(tag in row for row in table)]
    lengths = (len(counts), *range(1, len(counts))) if counts else ()
    subsets = itertools.chain.from_iterable(itertools.combinations(counts, length) for length in lengths)
    yield from itertools.islice(subsets, _MOST_READINGS)


def _suspects(members: Sequence[Module], size: int) -> dict[int, Count]:
    """By a tag that is the same on all ranks."""
    layers = [end for module in members for end in ends_of(module) if isinstance(end, SplitLinear) and end.opens]
    places: dict[int, int] = {}  # several modules may share a config
    counts: dict[int, Count] = {}
    for state in (vars(module) for module in members if not ends_of(module)):
        holders = state, *_settings(state)
        for holder in holders:
            places.setdefault(id(holder), len(places))
        found = [Count(holder, key, holder[key] * size) for holder in holders for key in _divided(holder, layers)]
        planned = state.get(_AS_PLANNED, {})
        found += [Count(state, key, planned[key]) for key, now in _numbers(state).items() if now < planned.get(key, 0)]
        for count in found:
            counts[zlib.crc32(f"{count.key} {places[id(count.holder)]}".encode())] = count
    return counts


def _divided(holder: dict[str, Any], layers: Sequence[SplitLinear]) -> Iterator[str]:
    """The numbers that describe a rank's features, alone or times the size of a head, and not those of all ranks."""
    numbers = _numbers(holder)
    for key, number in numbers.items():
        for layer in layers:
            own = sum(map(len, layer.own))
            sizes = {layer.head_size} if layer.head_size else {n for k, n in numbers.items() if k != key} - {own}
            products = {number * size for size in sizes}
            if number == own or (own in products and layer.shape[0] not in products):
                yield key


def _numbers(holder: dict[str, Any]) -> dict[str, int]:
    return {key: value for key, value in holder.items() if type(value) is int and value > 0}


def _settings(state: dict[str, Any]) -> list[dict[str, Any]]:
    """The attributes of plain objects, such as a config."""
    plain = [value for value in state.values() if not (callable(value) or memory.is_tensor(value))]
    found = [getattr(v, "__dict__", None) for v in plain if not type(v).__module__.startswith("hyper_parallel.")]
    return [holder for holder in found if isinstance(holder, dict)]
