"""Gives each matrix to one of the ranks that hold it, and plans its way there.

A matrix is put together along the mesh axes that cut it, the last cut first, with one all-to-all on each axis for a
whole round of matrices. So only the model's own groups are used, and each rank works the plan out alone: on an axis it
needs only its own layout. Among replicas nothing travels to the owner, and its result travels to all.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.dtensor.layout import Layout
from hyper_parallel.optim.weight_kinds import Matrices
from hyper_parallel.platform import Group, Shape
from hyper_parallel.platform.common.collectives import even_ranges, resized

ROUND_ELEMENTS = 1 << 25  # what a rank works on at a time, unless one matrix is larger


class Weight(NamedTuple):
    place: int  # among the parameters of the optimizer
    layout: Layout
    matrices: Matrices
    dtype: str  # in which it travels
    device: str


class _Axis(NamedTuple):
    group: Group
    dim: int | None
    runs: tuple[range, ...]  # each rank's, within the whole


class Hop(NamedTuple):
    """A job on one axis."""

    group: Group
    owner: int
    dim: int
    shape: Shape  # of what the group's ranks hold together
    parts: dict[int, range]  # of that, for each rank that has any
    sources: list[int]  # one rank for each distinct part, in their order

    def shape_on(self, index: int) -> Shape:
        return resized(self.shape, self.dim, len(self.parts[index]))


class Job(NamedTuple):
    """Neighbouring matrices of one weight, which have one owner."""

    weight: int
    number: int
    own_rows: range  # those of this rank's part that belong to it. There may be none
    hops: tuple[Hop, ...]  # towards the owner


class Round(NamedTuple):
    jobs: list[Job]
    dtype: str
    device: str
    label: str  # differs between ranks that have gradients for different parameters


def is_tied_across_stages(layout: Layout) -> bool:
    return any(split.dim is None and split.mesh.mesh_dim_names == ("pp",) for split in layout.splits)


def plan(weights: Sequence[Weight]) -> list[list[Round]]:
    """The rounds of each set of weights that lie on the same groups."""
    families: dict[object, dict[int, tuple[range, list[_Axis]]]] = {}
    for index, weight in enumerate(weights):
        numbers, axes = _shared(weight)
        key = weight.dtype, weight.device, *(axis.group.ranks for axis in axes)
        families.setdefault(key, {})[index] = numbers, axes
    return [_rounds(weights, members) for members in families.values()]


def _shared(weight: Weight) -> tuple[range, list[_Axis]]:
    """The matrices that this rank has a say in, and the axes on which it shares them."""
    layout, count = weight.layout, weight.matrices.number
    height, numbers, axes = layout.shape[0] // count, range(count), list[_Axis]()
    starts = [0] * len(layout.shape)
    for split in layout.splits:
        # Stages each work on their own copy of a tie: they list their weights in different orders.
        if split.mesh.size() == 1 or is_tied_across_stages(Layout((), (split,))):
            continue
        group, start = split.mesh.get_group(), starts[split.dim or 0]
        runs = tuple(range(start + run.start, start + run.stop) for run in split.ranges)
        if split.dim is not None:
            starts[split.dim] = runs[group.index].start
        is_first_cut = count > 1 and split.dim == 0 and all(axis.dim != 0 for axis in axes)
        if is_first_cut and _lies_between(runs, height):
            numbers = range(runs[group.index].start // height, runs[group.index].stop // height)
        else:
            axes.append(_Axis(group, split.dim, runs))
    return numbers, axes


def _lies_between(runs: Sequence[range], height: int) -> bool:
    """Whether each matrix falls to one rank."""
    held = [run for run in runs if run]
    return len(set(held)) == len(held) and not any(run.start % height or run.stop % height for run in runs)


def _rounds(weights: Sequence[Weight], members: dict[int, tuple[range, list[_Axis]]]) -> list[Round]:
    """The costliest job first, each to the rank with the least work so far."""
    columns = list(zip(*(axes for _, axes in members.values())))
    is_cut = [any(axis.dim is not None for axis in column) for column in columns]
    order = sorted(range(len(columns)), key=lambda place: not is_cut[place])  # replicas get their copies last
    sizes = [columns[place][0].group.size for place in order]
    room = ROUND_ELEMENTS // math.prod(column[0].group.size for column, cut in zip(columns, is_cut) if not cut)
    axes_of = {index: [axes[place] for place in order] for index, (_, axes) in members.items()}
    tasks = [
        (index, numbers, choices)
        for index, (shared, _) in members.items()
        for numbers, choices in _divided(weights[index], shared, axes_of[index], room)
    ]
    tasks.sort(key=lambda task: (math.prod(map(len, task[2])) > 1, -_cost(weights[task[0]].matrices) * len(task[1])))
    loads, rounds = np.zeros(sizes), list[list[Job]]()
    filling: dict[tuple[int, ...], tuple[int, int]] = {}  # by owner: its latest round, and its elements in that
    for index, numbers, choices in tasks:
        weight, eligible = weights[index], loads[np.ix_(*choices)]
        owner = tuple(
            own[int(place)] for own, place in zip(choices, np.unravel_index(eligible.argmin(), eligible.shape))
        )
        loads[owner] += _cost(weight.matrices) * len(numbers)
        (turn, filled), size = filling.get(owner, (0, 0)), len(numbers) * weight.matrices.rows * weight.matrices.columns
        turn, _ = filling[owner] = (turn + 1, size) if filled and filled + size > room else (turn, filled + size)
        rounds += [[]] if turn == len(rounds) else []
        rounds[turn].append(_job(index, weight, numbers, axes_of[index], owner))
    first = weights[next(iter(members))]
    checksum = zlib.crc32(repr([(weights[index].place, weights[index].matrices) for index in members]).encode())
    label = f"the {len(members)} weights that have gradients (checksum {checksum:x})"
    return [Round(jobs, first.dtype, first.device, label) for jobs in rounds]


def _cost(matrices: Matrices) -> int:
    short, long = sorted((matrices.rows, matrices.columns))
    return short * short * (2 * long + short)


def _divided(
    weight: Weight, shared: range, axes: Sequence[_Axis], room: int
) -> Iterator[tuple[range, list[Sequence[int]]]]:
    """Runs of matrices, and on each axis the ranks that may own them. An expert stays with ranks that hold it."""
    matrices = weight.matrices
    height = weight.layout.shape[0] // matrices.number
    cut = next((axis for axis in axes if axis.dim == 0 and matrices.number > 1), None)
    edges = {edge for run in (cut.runs if cut else ()) for edge in (run.start // height, -(-run.start // height))}
    for start, stop in itertools.pairwise(sorted({shared.start, shared.stop, *edges})):
        rows = range(start * height, stop * height)
        choices: list[Sequence[int]] = [
            [i for i, run in enumerate(axis.runs) if _common(run, rows)] if axis is cut else range(axis.group.size)
            for axis in axes
        ]
        most = max(1, room // (matrices.rows * matrices.columns))
        count = min(stop - start, max(math.prod(map(len, choices)), -(-(stop - start) // most)))
        yield from ((range(start + run.start, start + run.stop), choices) for run in even_ranges(stop - start, count))


def _job(index: int, weight: Weight, numbers: range, axes: Sequence[_Axis], owners: Sequence[int]) -> Job:
    layout = weight.layout
    height, hops = layout.shape[0] // weight.matrices.number, list[Hop]()
    box = [range(numbers.start * height, numbers.stop * height), *map(range, layout.shape[1:])]
    for (group, cut, runs), owner in zip(axes, owners):
        dim = cut or 0
        held = [_common(run, box[dim]) for run in runs or [box[dim]] * group.size]
        parts = {i: _from(box[dim].start, run) for i, run in enumerate(held) if run and all(box)}
        senders = {run: i for i, run in sorted(parts.items(), key=lambda part: (part[0] == owner, -part[0]))}
        hops.append(Hop(group, owner, dim, tuple(map(len, box)), parts, sorted(senders.values())))
        box[dim] = held[group.index]
    return Job(index, len(numbers), _from(layout.box[0].start, box[0]) if all(box) else range(0), tuple(hops[::-1]))


def _common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _from(origin: int, run: range) -> range:
    return range(run.start - origin, run.stop - origin)
