"""Cuts a step's arguments into micro-batches, and joins its outputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from hyper_parallel.platform import Tensor, memory, ops
from hyper_parallel.platform.common.collectives import even_ranges
from hyper_parallel.platform.common.tree import tree_map


class Microbatches(list[Any]):
    """An argument that is already cut: one value for each micro-batch, of any shapes."""


def split(value: object, dim: int | None, count: int, name: str) -> Sequence[Any]:
    """`count` values. Tensors, also inside containers, are cut along `dim`; the rest is repeated."""
    if isinstance(value, Microbatches):
        if len(value) != count:
            raise ValueError(f"{name} holds {len(value)} micro-batches, but the schedule runs {count}.")
        return value
    if dim is None:
        return [value] * count

    def piece(index: int, tensor: Tensor) -> Tensor:
        if not tensor.ndim:
            return tensor
        if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] < count:
            raise ValueError(
                f"{name} of shape {tuple(tensor.shape)} cannot be cut into {count} micro-batches along dim {dim}. Use "
                "a larger batch or fewer micro-batches."
            )
        run = even_ranges(tensor.shape[dim], count)[index]
        return ops.narrow(tensor, dim, run.start, len(run))

    return [tree_map(functools.partial(piece, index), value) for index in range(count)]


def chunk_dim(spec: object) -> int | None:
    """A dim, None for "whole", or torch's `TensorChunkSpec`."""
    dim = getattr(spec, "split_dim", spec)
    if dim is None or type(dim) is int:
        return dim
    raise TypeError(f"A chunk spec is the dim to cut along, or None to pass the value whole, not {spec!r}.")


def merge(values: Sequence[Any]) -> object:
    """Join the micro-batches' outputs along dim 0. What does not fit together stays as `Microbatches`."""
    first = values[0]
    if all(memory.is_tensor(value) for value in values):
        if len({(value.ndim, tuple(value.shape[1:])) for value in values}) == 1:
            return ops.cat([value if value.ndim else value.reshape((1,)) for value in values], 0)
    elif all(type(value) is type(first) for value in values):
        if first is None:
            return None
        if isinstance(first, dict) and all(value.keys() == first.keys() for value in values):
            return {key: merge([value[key] for value in values]) for key in first}
        if isinstance(first, (tuple, list)) and all(len(value) == len(first) for value in values):
            joined = [merge(column) for column in zip(*values)]
            return getattr(first, "_make", type(first))(joined)
    return Microbatches(values)
