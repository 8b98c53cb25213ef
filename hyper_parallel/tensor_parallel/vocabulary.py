"""Embedding and cross-entropy where each rank holds one run of the vocabulary."""

from __future__ import annotations

import numpy as np

from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.placements import Shard
from hyper_parallel.platform import Tensor, memory, ops
from hyper_parallel.platform.common.collectives import ranges_of
from hyper_parallel.tensor_parallel.edges import REPLICATE, Placed, moved, placed
from hyper_parallel.transport.arrays import Array


def embed_run(ids: Tensor, table: Tensor, run: range, size: int, frozen_row: int | None, label: str) -> Tensor:
    """The rows of the ids that lie in `run` of a vocabulary of `size`, and zeros for the others."""
    device = memory.device_of(table)
    numbers = _checked_ids(ids, size, None, f"The ids given to {label}")
    own, inside = _within(numbers, run)
    rows = ops.embedding(memory.from_numpy(own, device), table)
    if frozen_row is not None:
        rows = ops.where(memory.from_numpy((numbers != frozen_row)[..., None], device), rows, memory.alias(rows))
    return rows if len(run) == size else ops.where(memory.from_numpy(inside[..., None], device), rows, 0)


def vocab_parallel_cross_entropy(
    logits: Tensor | DTensor,
    labels: Tensor,
    device_mesh: DeviceMesh | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    vocab_size: int | None = None,
) -> Tensor:
    """The float32 cross-entropy of logits `[..., vocabulary]` whose last dimension is split over a 1-D mesh.

    Every rank passes all the labels and gets the same result. The ranks exchange two numbers a token, never the logits.
    `vocab_size`, if given, is checked against the ranks' parts.
    """
    mesh = logits.device_mesh if isinstance(logits, DTensor) and device_mesh is None else device_mesh
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(f"vocab_parallel_cross_entropy needs the 1-D mesh that splits the logits, not {mesh!r}.")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    group, label = mesh.get_group(), "the logits"
    part = moved(placed(logits, Shard(-1), mesh, label), Shard(-1), group, label)
    if tuple(labels.shape) != tuple(part.local.shape[:-1]):
        raise ValueError(
            f"Logits of shape {tuple(part.local.shape)} need labels of shape {tuple(part.local.shape[:-1])}, not "
            f"{tuple(labels.shape)}: the vocabulary is the last dimension."
        )
    runs = part.runs(group, label)
    if not all(runs) or vocab_size not in (None, runs[-1].stop):
        raise ValueError(
            f"The ranks hold {list(map(len, runs))} logits a token, which are not the parts of a vocabulary of "
            f"{vocab_size or runs[-1].stop}. Pass the output of a ColwiseParallel head as it is."
        )
    numbers, device = _checked_ids(labels, runs[-1].stop, ignore_index, "The labels"), memory.device_of(part.local)
    own, inside = _within(numbers.reshape(-1, 1), runs[group.index])
    rows = part.local.reshape((numbers.size, len(runs[group.index])))
    rows = rows if memory.dtype_name(rows) == "float64" else ops.cast(rows, "float32")
    picked = ops.take_along_dim(rows, memory.from_numpy(own, device), 1)
    pair = ops.cat([ops.logsumexp(rows, 1, True), ops.where(memory.from_numpy(inside, device), picked, 0)], 1)

    by_rank = Placed(pair.reshape((1, numbers.size, 2)), Shard(0), ranges_of([1] * group.size))
    totals, targets = ops.split(moved(by_rank, REPLICATE, group, "the terms of the loss").local, [1, 1], 2)
    if vocab_size is None and not isinstance(logits, DTensor) and group.size > 1:
        _refuse_copies(memory.to_numpy(totals).reshape(group.size, -1))
    counted = numbers != ignore_index
    losses = (ops.logsumexp(totals, 0) - ops.sum(targets, 0)).reshape(numbers.shape)
    losses = ops.where(memory.from_numpy(counted, device), losses, 0)
    if reduction == "none":
        return losses
    return ops.sum(losses) if reduction == "sum" else ops.sum(losses) / float(counted.sum())


def _refuse_copies(totals: Array) -> None:
    """Whole logits on every rank would pass for a larger vocabulary. A head of zeros gives all tokens one total."""
    if totals.size and (totals == totals[0]).all() and not np.allclose(totals, totals[0, 0]):
        raise ValueError(
            "All ranks passed the same logits to vocab_parallel_cross_entropy, not their parts of the vocabulary. Give "
            "the head ColwiseParallel(), or use a plain cross-entropy. If the parts really are equal, pass vocab_size."
        )


def _checked_ids(ids: Tensor, size: int, ignored: int | None, subject: str) -> Array:
    """An id outside the vocabulary lies in no rank's run, so no kernel would notice it."""
    numbers = memory.to_numpy(ids)
    if numbers.dtype.kind not in "iu":
        raise TypeError(f"{subject} must be integers, not {numbers.dtype}.")
    numbers = numbers.astype(np.int64, copy=False)
    if (outside := numbers[((numbers < 0) | (numbers >= size)) & (numbers != ignored)]).size:
        raise IndexError(f"{subject} include {outside[0]}, which is outside the vocabulary of {size}.")
    return numbers


def _within(numbers: Array, run: range) -> tuple[Array, Array]:
    inside = (numbers >= run.start) & (numbers < run.stop)
    return np.where(inside, numbers - run.start, 0), np.asarray(inside)
