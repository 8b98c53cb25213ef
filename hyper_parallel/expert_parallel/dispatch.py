"""Where each token goes. It is all index arithmetic on the host: the sizes of an all-to-all are needed there anyway."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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
