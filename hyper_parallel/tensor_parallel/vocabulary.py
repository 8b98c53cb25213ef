"""Embedding and cross-entropy where each rank holds one run of the vocabulary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np

from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.dtensor.mesh import DeviceMesh, as_mesh, is_mesh
from hyper_parallel.dtensor.placements import Shard
from hyper_parallel.platform import Group, Tensor, autograd, memory, ops
from hyper_parallel.platform.common.collectives import all_gather, ranges_of
from hyper_parallel.platform.common.transfers import check_later, uploaded
from hyper_parallel.tensor_parallel.edges import REPLICATE, Placed, moved, placed
from hyper_parallel.transport.arrays import Array


def embed_run(ids: Tensor, table: Tensor, run: range, size: int, frozen_row: int | None, label: str) -> Tensor:
    """The rows of the ids that lie in `run` of a vocabulary of `size`, and zeros for the others."""
    ids = as_int64(ids, memory.device_of(table), subject := f"The ids given to {label}")
    check_ids_later(ids, size, subject)
    own, inside = within(ids, run.start, len(run))
    rows, column = ops.embedding(own, table), (*ids.shape, 1)
    if frozen_row is not None:
        rows = ops.where(ops.equal(ids, frozen_row).reshape(column), memory.alias(rows), rows)
    return rows if len(run) == size else ops.where(inside.reshape(column), rows, 0)


def check_ids_later(ids: Tensor, size: int, subject: str) -> None:
    check_later(partial(_check_ids, size=size, ignored=None, subject=subject), [ids])


def check_labels_later(labels: Tensor, size: int, ignored: int) -> None:
    check_later(partial(_check_ids, size=size, ignored=ignored, subject="The labels"), [labels])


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
    mesh = as_mesh(mesh) if is_mesh(mesh) else mesh
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(f"vocab_parallel_cross_entropy needs the 1-D mesh that splits the logits, not {mesh!r}.")
    check_reduction(reduction)
    group, label = mesh.get_group(), "the logits"
    part = moved(placed(logits, Shard(-1), mesh, label), Shard(-1), group, label)
    if tuple(labels.shape) != tuple(part.local.shape[:-1]):
        raise ValueError(
            f"Logits of shape {tuple(part.local.shape)} need labels of shape {tuple(part.local.shape[:-1])}, not "
            f"{tuple(labels.shape)}: the vocabulary is the last dimension."
        )
    width, count = part.local.shape[-1], math.prod(labels.shape)
    labels = as_int64(labels, memory.device_of(part.local), "The labels")
    start = checked_start(part, group, labels, vocab_size, ignore_index)
    own, inside = within(labels.reshape((count, 1)), start, width)
    rows = part.local.reshape((count, width))
    rows = rows if memory.dtype_name(rows) == "float64" else ops.cast(rows, "float32")
    pair = ops.cat([ops.logsumexp(rows, 1, True), ops.where(inside, ops.take_along_dim(rows, own, 1), 0)], 1)
    losses = joined_losses(pair, group, may_be_copies=vocab_size is None and not isinstance(logits, DTensor))
    return reduced(losses.reshape(labels.shape), labels, ignore_index, reduction)


def joined_losses(terms: Tensor, group: Group | None, may_be_copies: bool) -> Tensor:
    """Each token's loss, from [tokens, 2]: the log-sum-exp of this rank's logits, and the label's logit or 0."""
    if group is None:
        total, target = ops.split(terms, [1, 1], 1)
        return total - target
    by_rank = Placed(terms.reshape((1, *terms.shape)), Shard(0), ranges_of([1] * group.size))
    totals, targets = ops.split(moved(by_rank, REPLICATE, group, "the terms of the loss").local, [1, 1], 2)
    if may_be_copies and group.size > 1:
        check_later(_refuse_copies, [totals])
    return ops.logsumexp(totals, 0) - ops.sum(targets, 0)


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")


def reduced(losses: Tensor, labels: Tensor, ignored: int, reduction: str) -> Tensor:
    counted = ~ops.equal(labels, ignored)
    losses = ops.where(counted, losses, 0)
    if reduction == "none":
        return losses
    total = ops.sum(losses)
    return total if reduction == "sum" else total / ops.sum(ops.cast(counted, memory.dtype_name(total)))


def checked_start(part: Placed, group: Group, labels: Tensor, size: int | None, ignored: int) -> Tensor | int:
    """Where this rank's run of the vocabulary starts. Only a device needs to know, so the host does not ask it."""
    width = part.local.shape[cast(Shard, part.placement).dim]

    def check(numbers: Array, widths: Sequence[int] | Array) -> None:
        if widths[group.index] != width:  # the device keeps only shapes
            return
        if not all(widths) or size not in (None, sum(widths)):
            raise ValueError(
                f"The ranks hold {list(map(int, widths))} logits a token, which are not the parts of a vocabulary of "
                f"{size or sum(widths)}. Pass the output of a ColwiseParallel head as it is."
            )
        _check_ids(numbers, sum(widths), ignored, "The labels")

    if part.ranges or group.device_type == "cpu" or group.size == 1 or not width:
        runs = part.runs(group, "the logits")
        check(np.zeros(0, np.int64), list(map(len, runs)))
        check_labels_later(labels, runs[-1].stop, ignored)
        return runs[group.index].start
    own = memory.from_numpy(np.array([width], np.int64), group.device_type)
    widths = autograd.untraced(
        all_gather, own, group, 0, ranges_of([1] * group.size), "finding the sizes of the logits"
    )
    check_later(check, [labels, widths])
    return ops.sum(ops.narrow(widths, 0, 0, group.index)) if group.index else 0


def _refuse_copies(totals: Array) -> None:
    """Whole logits on every rank would pass for a larger vocabulary. A head of zeros gives all tokens one total."""
    if totals.size and (totals == totals[0]).all() and not np.allclose(totals, totals.flat[0]):
        raise ValueError(
            "All ranks of the mesh have the same logits, and not their parts of the vocabulary. Give the head "
            "ColwiseParallel(), or take the loss without a mesh. If the parts really are equal, pass vocab_size."
        )


def as_int64(ids: Tensor, device: str, subject: str) -> Tensor:
    if "int" not in (dtype := memory.dtype_name(ids)):
        raise TypeError(f"{subject} must be integers, not {dtype}.")
    return ops.cast(uploaded(ids, device), "int64")


def _check_ids(numbers: Array, size: int, ignored: int | None, subject: str) -> None:
    """An id outside the vocabulary lies in no rank's run, so no kernel would notice it."""
    if (outside := numbers[((numbers < 0) | (numbers >= size)) & (numbers != ignored)]).size:
        raise IndexError(f"{subject} include {outside[0]}, which is outside the vocabulary of {size}.")


def within(ids: Tensor, start: Tensor | int, length: int) -> tuple[Tensor, Tensor]:
    """The ids counted from the start of a run, or 0 for those outside it; and which are inside."""
    own = ids - start
    inside = (own >= 0) & (own < length)
    return ops.where(inside, own, 0), inside
