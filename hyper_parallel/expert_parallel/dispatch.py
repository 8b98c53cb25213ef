"""Where each token goes, and the plain way there and back: dispatch, experts and combine, one after another.

Tokens are sorted and counted on their device. Only the counts reach the host, which needs the sizes of an all-to-all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hyper_parallel.expert_parallel.batches import Adapters, Arrangement, Batch, Work, arrange, swiglu_of
from hyper_parallel.expert_parallel.runs import by_column, selected
from hyper_parallel.platform import Group, Tensor, get_platform, memory, ops
from hyper_parallel.platform.common.collectives import gathered_values
from hyper_parallel.transport.arrays import Array


@dataclass(frozen=True)
class Chunk:
    """One all-to-all, as one rank sees it."""

    sent: list[int]  # rows, by rank
    received: list[int]
    arrangement: Arrangement


@dataclass(frozen=True)
class Dispatch:
    order: Tensor  # in which the flat choices leave: by chunk, and within each by expert
    inverse: Tensor
    chunks: list[Chunk]


def plan_alone(choices: Tensor, experts: int, work: Work) -> Dispatch:
    """For a rank that holds all experts. With a grouped kernel, the host never learns the counts."""
    order, inverse, ends = ops.group_by(choices.reshape((-1,)), experts)
    rows = [order.shape[0]]
    if work.has_kernel or experts == 1:
        arrangement = Arrangement(None, [Batch(range(experts), rows[0], ends, filled=False)])
    else:
        arrangement = arrange(_counts(memory.to_numpy(ends)[None]), 0, work)
    return Dispatch(order, inverse, [Chunk(rows, rows, arrangement)])


def plan_together(choices: Tensor, owned: Sequence[range], group: Group, chunks: int | None, work: Work) -> Dispatch:
    """`owned[r]` are the experts that rank r holds. This is the one place where the host waits for the device."""
    experts = owned[-1].stop
    order, inverse, ends = ops.group_by(choices.reshape((-1,)), experts)
    table = gathered_values(group, ends, "counting the tokens for each expert")
    sizes = cut_into_chunks(_counts(table), owned, chunks or 1)
    if len(sizes) > 1 and (by_chunk := by_column(sizes[:, group.index].T, work.device)):
        order, inverse = selected(order, by_chunk[0]), selected(by_chunk[1], inverse)
    return Dispatch(order, inverse, [plan_chunk(part, owned, group.index, work, chunks is not None) for part in sizes])


def cut_into_chunks(counts: Array, owned: Sequence[range], chunks: int) -> Array:
    """From the tokens that each rank has for each expert, to [chunk, rank, expert].

    A chunk covers an equal share of each rank's experts, not of its tokens. So products stay large and weights are
    read once: only an expert that lies across two chunks has its tokens cut.
    """
    if chunks == 1:
        return counts[None]
    places = np.concatenate([np.arange(len(run)) for run in owned])
    widths = np.concatenate([np.full(len(run), len(run)) for run in owned])
    reached = np.clip(np.arange(chunks + 1)[:, None] * widths - places * chunks, 0, chunks)
    return np.diff(counts * reached[:, None] // chunks, axis=0)


def plan_chunk(sizes: Array, owned: Sequence[range], rank: int, work: Work, is_fused: bool) -> Chunk:
    """`sizes[r, e]` rows go from rank r to expert e."""
    arriving = sizes[:, owned[rank].start : owned[rank].stop]
    sent, received = np.add.reduceat(sizes[rank], [run.start for run in owned]).tolist(), arriving.sum(1).tolist()
    if not is_fused:
        stand_in = np.eye(1, arriving.shape[1], dtype=np.int64)
        return Chunk(sent, received, arrange(arriving if any(received) else stand_in, 0, work))
    if not any(received):
        return Chunk(sent, received, Arrangement(None, []))
    first, last = np.flatnonzero(arriving.sum(0))[[0, -1]].tolist()
    return Chunk(sent, received, arrange(arriving[:, first : last + 1], first, work))


def _counts(ends: Array) -> Array:
    counts = ends.copy()
    counts[:, 1:] -= ends[:, :-1]
    return counts


def dispatch_and_combine(
    rows: Tensor, matrices: Sequence[Tensor], chunk: Chunk, group: Group, adapters: Adapters = ()
) -> Tensor:
    all_to_all = get_platform().differentiable_all_to_all
    rows = all_to_all(rows, group, input_split_sizes=chunk.sent, output_split_sizes=chunk.received)
    rows = swiglu_of(rows, matrices, chunk.arrangement, adapters)
    return all_to_all(rows, group, input_split_sizes=chunk.received, output_split_sizes=chunk.sent)
