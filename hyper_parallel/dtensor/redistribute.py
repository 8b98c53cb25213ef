"""The collectives that take a tensor from one placement to another, each beside its backward.

A replicated value counts once. So a rank's gradient is the whole one under Replicate, its run of that under Shard,
and under Partial the derivative with respect to its own term: for a sum, the whole one again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from hyper_parallel.dtensor.layout import Layout, Split
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.placements import Partial, Placement, Replicate, Shard, commute
from hyper_parallel.platform import Group, Shape, Tensor, memory, ops
from hyper_parallel.platform.common import collectives
from hyper_parallel.platform.common.collectives import (
    LinearMap,
    Ranges,
    chain,
    chunk_ranges,
    embed,
    keep,
    scaled,
    zeros_like,
)
from hyper_parallel.transport.arrays import ReduceOp

_DOING = "redistributing a DTensor"


def layout_for(shape: Shape, meshes: Sequence[DeviceMesh], placements: Sequence[Placement]) -> Layout:
    """Mesh dimensions that shard the same tensor dimension cut it in their order."""
    layout = Layout(tuple(shape))
    for mesh, placement in zip(meshes, placements):
        layout = layout.split(mesh, placement.dim) if isinstance(placement, Shard) else layout.replicated(mesh)
    return layout


def route(layout: Layout, source: Sequence[Placement], target: Sequence[Placement]) -> list[LinearMap]:
    """The moves from a part of `layout` under `source`, to the part of `layout_for` under `target`."""
    splits, current = layout.splits, list(source)
    goal = layout_for(layout.shape, [split.mesh for split in splits], target).splits
    # A cut that lies inside a changing one, along the same tensor dimension, is undone first and made again after.
    unsettled: set[int | None] = set()
    changing, undone = [], []
    for index, (split, wanted) in enumerate(zip(splits, goal)):
        if split.dim is not None and (split.dim in unsettled or not _is_a_partition(split, wanted)):
            undone.append(index)
        if index in undone or source[index] != target[index] or split.ranges != wanted.ranges:
            changing.append(index)
            if split.mesh.size() > 1:
                unsettled |= {split.dim, wanted.dim}
    steps = []
    if not commute([*source, *target]):
        undone += [index for index, placement in enumerate(source) if isinstance(placement, Partial)]
        changing = sorted({*changing, *undone})
    for index in sorted(undone, reverse=True):
        steps.append(
            redistribute_along(splits[index].mesh.get_group(), current[index], Replicate(), splits[index].ranges)
        )
        current[index] = Replicate()
    for index in changing:
        group = splits[index].mesh.get_group()
        steps.append(redistribute_along(group, current[index], target[index], splits[index].ranges, goal[index].ranges))
    return steps


def _is_a_partition(split: Split, wanted: Split) -> bool:
    """False for runs with replicas, and for runs that are to become others along the same dimension."""
    if split.dim == wanted.dim:
        return split.ranges == chunk_ranges(split.ranges[-1].stop, len(split.ranges))
    return sum(map(len, split.ranges)) == split.ranges[-1].stop


def redistribute_along(
    group: Group, source: Placement, target: Placement, held: Ranges = (), wanted: Ranges = (), doing: str = _DOING
) -> LinearMap:
    """The move along one mesh dimension. `held` and `wanted` are the runs of a source and a target that are Shard."""
    if source == target or group.size == 1:
        return LinearMap(keep, keep)
    if isinstance(source, Shard):
        gather, take = _gather_and_take(group, source.dim, held, doing)
        if isinstance(target, Shard):
            return LinearMap(
                lambda x: collectives.all_to_all(x, group, source.dim, held, target.dim, wanted, doing),
                lambda g: collectives.all_to_all(g, group, target.dim, wanted, source.dim, held, doing),
            )
        if target == Partial("sum"):
            return LinearMap(lambda x: embed(x, source.dim, held[group.index], held[-1].stop), take)
        return chain([LinearMap(gather, take), redistribute_along(group, Replicate(), target, doing=doing)])
    if isinstance(source, Replicate):
        if isinstance(target, Shard):
            gather, take = _gather_and_take(group, target.dim, wanted, doing)
            return LinearMap(take, gather)
        if target == Partial("sum"):
            return LinearMap(zeros_like if group.index else keep, keep)
        return copy_to_parallel_region(group, doing)
    if source.reduce_op in ("max", "min"):
        reduce = _extreme(group, cast(ReduceOp, source.reduce_op), doing)
        return chain([reduce, redistribute_along(group, Replicate(), target, (), wanted, doing)])
    scale = 1 / group.size if source.reduce_op == "avg" else 1.0
    share = partial(scaled, scale=scale)
    if isinstance(target, Shard):
        gather, _ = _gather_and_take(group, target.dim, wanted, doing)
        return LinearMap(
            lambda x: collectives.reduce_scatter(x, group, target.dim, wanted, doing, scale=scale),
            lambda g: share(gather(g)),
        )
    reduce = LinearMap(lambda x: collectives.all_reduce(x, group, doing, scale=scale), share)
    return reduce if isinstance(target, Replicate) else chain([reduce, redistribute_along(group, Replicate(), target)])


def copy_to_parallel_region(group: Group, doing: str) -> LinearMap:
    """For a replicated value of which each rank makes another use."""
    return LinearMap(keep, lambda g: collectives.all_reduce(g, group, doing))


def gather_from_sequence_parallel_region(group: Group, dim: int, held: Ranges, doing: str) -> LinearMap:
    """A gather followed by `copy_to_parallel_region`, with one reduce-scatter for both in backward."""
    return LinearMap(
        lambda x: collectives.all_gather(x, group, dim, held, doing),
        lambda g: collectives.reduce_scatter(g, group, dim, held, doing),
    )


def _gather_and_take(
    group: Group, dim: int, ranges: Ranges, doing: str
) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    return (
        lambda x: collectives.all_gather(x, group, dim, ranges, doing),
        lambda x: collectives.split(x, dim, ranges[group.index]),
    )


def _extreme(group: Group, op: ReduceOp, doing: str) -> LinearMap:
    """The ranks that hold the maximum or minimum share its gradient equally."""
    held: list[Tensor] = []

    def there(term: Tensor) -> Tensor:
        result = collectives.all_reduce(term, group, doing, op)
        if math.prod(term.shape):
            held.append(cast(Tensor, memory.alias(term) == result))
        return result

    def back(grad: Tensor) -> Tensor:
        if not held:
            return grad
        wins = ops.cast(held[0], memory.dtype_name(grad))
        return grad * wins / collectives.all_reduce(wins, group, doing)

    return LinearMap(there, back)
