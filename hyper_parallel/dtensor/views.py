"""The changes of shape that leave each rank's part of a DTensor its own, so that logits can reach a loss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from hyper_parallel.dtensor.layout import Layout
from hyper_parallel.platform import Shape


def reshaped(layout: Layout, shape: Sequence[int]) -> Layout:
    """Each sharded dimension must come through whole. `shape` may have a -1."""
    count, known = math.prod(layout.shape), math.prod(length for length in shape if length != -1)
    new = tuple(count // max(known, 1) if length == -1 else length for length in shape)
    if math.prod(new) != count or list(shape).count(-1) > 1 or min(new, default=0) < 0:
        raise ValueError(f"A DTensor of shape {layout.shape} cannot take the shape {tuple(shape)}.")
    splits = [s if s.dim is None else replace(s, dim=_same_dim(layout.shape, new, s.dim)) for s in layout.splits]
    return Layout(new, tuple(splits))


def flattened(shape: Shape, start: int, end: int) -> Shape:
    shape = shape or (1,)
    first, last = range(len(shape))[start], range(len(shape))[end]
    if first > last:
        raise ValueError(f"start_dim={start} comes after end_dim={end} in a DTensor of shape {shape}.")
    return (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


def transposed(layout: Layout, first: int, second: int) -> Layout:
    order = list(range(len(layout.shape)))
    order[first], order[second] = order[second], order[first]
    splits = [s if s.dim is None else replace(s, dim=order[s.dim]) for s in layout.splits]
    return Layout(tuple(layout.shape[dim] for dim in order), tuple(splits))


def _same_dim(old: Shape, new: Shape, dim: int) -> int:
    for index, length in enumerate(new):
        if (length,) == old[dim : dim + 1] and math.prod(new[:index]) == math.prod(old[:dim]):
            return index
    raise ValueError(
        f"The shape {new} merges or cuts dimension {dim} of a DTensor of shape {old}, which is sharded. Redistribute "
        "it first, or work on .to_local()."
    )
