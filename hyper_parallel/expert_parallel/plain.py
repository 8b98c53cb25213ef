"""The plain path: dispatch, experts and combine one after another, differentiated by the framework."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from hyper_parallel.expert_parallel.dispatch import Chunk, Permutation
from hyper_parallel.platform import Group, Tensor, get_platform, memory, ops
from hyper_parallel.platform.common.collectives import LinearMap
from hyper_parallel.transport.arrays import Array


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
