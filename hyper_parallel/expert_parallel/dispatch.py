"""Where each token goes, and the plain way there and back: dispatch, experts and combine, one after another.

The plan is all index arithmetic on the host, where the sizes of an all-to-all are needed anyway.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from hyper_parallel.platform import Group, Tensor, get_platform, memory, ops
from hyper_parallel.platform.common.collectives import LinearMap
from hyper_parallel.transport.arrays import Array


@dataclass(frozen=True)
class Permutation:
    """Row i of the result is row `order[i]`, and `inverse` undoes that."""

    order: Array
    inverse: Array

    @staticmethod
    def of(order: Array) -> Permutation:
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        return Permutation(order, inverse)


@dataclass(frozen=True)
class Chunk:
    """One all-to-all, as one rank sees it."""

    sent: list[int]  # rows, by rank
    received: list[int]
    by_expert: Permutation | None  # rows arrive by rank. None if that is by expert too
    counts: list[int]  # the rows received, by this rank's experts


@dataclass(frozen=True)
class Dispatch:
    outgoing: Permutation  # of the flat choices: by chunk, and within each by expert
    chunks: list[Chunk]


def plan_dispatch(choices: Array, counts: Array, owned: Sequence[range], rank: int, chunks: int) -> Dispatch:
    """`counts[r, e]` is how many tokens rank r has for expert e, and `owned[r]` are the experts that it holds.

    A chunk covers an equal share of each rank's experts, not of its tokens. So products stay large and weights are
    read once: only an expert that lies across two chunks has its tokens cut.
    """
    places = np.concatenate([np.arange(len(run)) for run in owned])
    widths = np.concatenate([np.full(len(run), len(run)) for run in owned])
    reached = np.clip(np.arange(chunks + 1)[:, None] * widths - places * chunks, 0, chunks)
    sizes = np.diff(counts * reached[:, None] // chunks, axis=0)  # [chunk, rank, expert]
    by_expert = _sorting(choices.ravel())
    planned = []
    for table in sizes:
        arriving = table[:, owned[rank].start : owned[rank].stop]
        order = _by_column(arriving)
        permutation = Permutation.of(order) if (np.diff(order) < 0).any() else None
        sent = np.add.reduceat(table[rank], [run.start for run in owned])
        planned.append(Chunk(sent.tolist(), arriving.sum(1).tolist(), permutation, arriving.sum(0).tolist()))
    return Dispatch(Permutation.of(by_expert[_by_column(sizes[:, rank].T)]), planned)


def _by_column(sizes: Array) -> Array:
    """For runs of these sizes that lie in row-major order, the order that puts them column by column."""
    return _sorting(np.repeat(np.tile(np.arange(sizes.shape[1]), len(sizes)), sizes.ravel()))


def _sorting(keys: Array) -> Array:
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")  # narrow keys sort by radix


def dispatch_and_combine(rows: Tensor, matrices: Sequence[Tensor], chunk: Chunk, group: Group) -> Tensor:
    all_to_all = get_platform().differentiable_all_to_all
    rows = all_to_all(rows, group, input_split_sizes=chunk.sent, output_split_sizes=chunk.received)
    if chunk.by_expert:
        rows = permute(chunk.by_expert)(rows)
    rows = grouped_swiglu(rows, matrices, chunk.counts)
    if chunk.by_expert:
        rows = unpermute(chunk.by_expert)(rows)
    return all_to_all(rows, group, input_split_sizes=chunk.received, output_split_sizes=chunk.sent)


def grouped_swiglu(rows: Tensor, matrices: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """Each expert on its run of rows. `matrices` are gate, up and down, each [experts x hidden, inner]."""
    if not rows.shape[0]:
        # A row of zeros, so that an idle rank saves and gathers the weights at the same points as its peers.
        idle = grouped_swiglu(ops.sum(rows, 0, keepdim=True), matrices, [1, *counts[1:]])
        return selected(idle, np.empty(0, np.int64))
    blocks = [ops.split(matrix, [rows.shape[1]] * len(counts), 0) for matrix in matrices]
    outputs = [
        ops.linear(ops.swiglu(ops.matmul(own, gate), ops.matmul(own, up)), down)
        for own, gate, up, down in zip(ops.split(rows, counts, 0), *blocks)
        if own.shape[0]
    ]
    return ops.cast(ops.cat(outputs, 0), memory.dtype_name(rows))  # autocast may have chosen another


def selected(rows: Tensor, indices: Array) -> Tensor:
    return ops.index_select(rows, 0, memory.from_numpy(indices, memory.device_of(rows)))


def permute(permutation: Permutation) -> LinearMap:
    """Its backward is a selection too. The framework's would be a scatter: slower, and on a GPU not repeatable."""
    return LinearMap(partial(selected, indices=permutation.order), partial(selected, indices=permutation.inverse))


def unpermute(permutation: Permutation) -> LinearMap:
    return permute(Permutation(permutation.inverse, permutation.order))
