"""Notices code that has read a shard's `shape` or `len`, and goes on as if that were the whole's."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Sequence

import numpy as np

from hyper_parallel.core.shards.marks import mark_of
from hyper_parallel.platform import Shape, Tensor, get_platform, memory
from hyper_parallel.platform.common.backend import DRAW_COUNTERS

_states: dict[Shape, object] = {}  # of the generators, when the user last read each shape
_measured: set[Shape] = set()  # by `len`


def note_shape(shard: Tensor) -> None:
    _states[memory.shape_of(shard)] = _generators()


def note_length(shard: Tensor) -> None:
    _measured.add(memory.shape_of(shard))


def forget_shapes() -> None:
    """Later draws, such as dropout's, have nothing to do with them."""
    _states.clear()
    _measured.clear()


def warn_of_draws(name: str, shard: Tensor, operands: Sequence[Tensor], whole: Shape) -> None:
    """Before an elementwise operation. Only all ranks together could tell whether their seeds are equal."""
    if not _states or (own := memory.shape_of(shard)) == whole or own not in _states:
        return
    has_plain = any(mark_of(tensor) is None and memory.shape_of(tensor) == own for tensor in operands)
    if has_plain and _states.pop(own) != _generators():
        warnings.warn(
            f"`{name}` combines a shard with values that seem to be drawn in its `shape`, which is that of this rank's "
            "part. Ranks that are seeded alike then repeat each other's rows. Draw with randn_like or rand_like, or in "
            "the whole shape.",
            stacklevel=2,
        )


def warn_of_row(shard: Tensor, index: object, whole: Shape) -> None:
    """An index that comes out of `range` or `len` is a plain int, and no longer knows what it is in the whole."""
    own, first = memory.shape_of(shard), index[0] if isinstance(index, tuple) and index else index
    if own[:1] == whole[:1] or not (own in _states or own in _measured):
        return
    bounds = (first.start, first.stop) if isinstance(first, slice) else (first,)
    rows = [bound for bound in bounds if type(bound) is int and 0 < bound <= own[0]]
    if bool(rows) if own in _measured else (type(first) is int and first == own[0] - 1):
        _measured.discard(own)
        warnings.warn(
            f"A shard's indices are those of the whole, with {whole[0]} rows, but its `len` and `range(shape[0])` "
            f"count the {own[0]} of this rank. If the index {first} comes from there, use slices or negative indices, "
            "or work inside `with gathered(model):`.",
            stacklevel=2,
        )


def _generators() -> object:
    return get_platform().device.rng_state(), pickle.dumps((np.random.get_state(), DRAW_COUNTERS))
