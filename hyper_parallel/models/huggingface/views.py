"""A tensor that is put together from stored ones. Any box of it is read from just the boxes that it needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.platform import Shape
from hyper_parallel.transport.arrays import Array

ReadStored = Callable[[str, Box, Array], None]
_SLACK = 1 << 10  # reading this many elements for nothing costs less than another call


class View(NamedTuple):
    """JSON can hold it. By `kind`, `how` is:

    stored: the tensor's key.
    cut: the corner in the input, and for each dim the input's dim that it runs along, or None.
    cat: the dim.
    reshape, zeros: nothing.
    """

    kind: str
    shape: Shape
    how: Any = None
    inputs: tuple[View, ...] = ()

    @staticmethod
    def from_json(content: Sequence[Any]) -> View:
        kind, shape, how, inputs = content
        return View(kind, tuple(shape), how, tuple(map(View.from_json, inputs)))

    def leaves(self) -> Iterator[View]:
        """The stored tensors that it is made of."""
        if self.kind == "stored":
            yield self
        for each in self.inputs:
            yield from each.leaves()

    def read(self, stored: ReadStored, box: Box, out: Array) -> None:
        """Fill `out`, of any dtype and strides."""
        if self.kind == "stored":
            stored(self.how, box, out)
        elif self.kind == "zeros":
            out[...] = 0
        else:
            {"cut": _read_cut, "cat": _read_cat, "reshape": _read_reshaped}[self.kind](self, stored, box, out)


def _read_cut(view: View, stored: ReadStored, box: Box, out: Array) -> None:
    corner, dims = view.how
    start, stop = list(corner), [at + 1 for at in corner]
    for dim, low, high in zip(dims, *box):
        if dim is not None:
            start[dim], stop[dim] = corner[dim] + low, corner[dim] + high
    kept = [dim for dim in dims if dim is not None]
    ordered = out.squeeze(tuple(own for own, dim in enumerate(dims) if dim is None)).transpose(np.argsort(kept))
    dropped = tuple(dim for dim in range(len(corner)) if dim not in kept)
    view.inputs[0].read(stored, Box(tuple(start), tuple(stop)), np.expand_dims(ordered, dropped))


def _read_cat(view: View, stored: ReadStored, box: Box, out: Array) -> None:
    corner, dim = [0] * len(view.shape), view.how
    for each in view.inputs:
        if corner[dim] < box.stop[dim] and corner[dim] + each.shape[dim] > box.start[dim]:
            place = Box(tuple(corner), tuple(at + size for at, size in zip(corner, each.shape)))
            if common := place.overlap(box):
                each.read(stored, common.within(place), common.within(box).of(out))
        corner[dim] += each.shape[dim]


def _read_reshaped(view: View, stored: ReadStored, box: Box, out: Array) -> None:
    """It reads a box around the elements. If that has too many others, each half is tried in turn."""
    source = view.inputs[0]
    places = [_places(view.shape[own], source.shape[its], box, own) for own, its in _groups(view.shape, source.shape)]
    along = [each for group in places for each in group]
    around = Box(tuple(int(each.min()) for each in along), tuple(int(each.max()) + 1 for each in along))
    if around.size > 2 * box.size + _SLACK:
        dim = next(dim for dim, length in enumerate(box.shape) if length > 1)
        middle = (box.start[dim] + box.stop[dim]) // 2
        for half in (
            Box(box.start, (*box.stop[:dim], middle, *box.stop[dim + 1 :])),
            Box((*box.start[:dim], middle, *box.start[dim + 1 :]), box.stop),
        ):
            _read_reshaped(view, stored, half, half.within(box).of(out))
        return
    values = np.empty(around.shape, out.dtype)
    source.read(stored, around, values)
    if around.size > box.size:
        axes = [axis for axis, group in enumerate(places) for _ in group]
        shapes = [[-1 if other == axis else 1 for other in range(len(places))] for axis in axes]
        values = values[tuple((each - each.min()).reshape(shape) for each, shape in zip(along, shapes))]
    out[...] = values.reshape(out.shape)


def _groups(first: Shape, second: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of dims of the two shapes that have the same elements."""
    ends = [{math.prod(shape[:end]): end for end in range(1, len(shape) + 1)} for shape in (first, second)]
    starts = 0, 0
    for size in sorted(ends[0].keys() & ends[1].keys()):
        yield slice(starts[0], ends[0][size]), slice(starts[1], ends[1][size])
        starts = ends[0][size], ends[1][size]


def _places(shape: Shape, source: Shape, box: Box, dims: slice) -> tuple[Array, ...]:
    """For each of the source's dims in a group, where along it the elements of the box lie."""
    flat = np.ravel_multi_index(np.ix_(*map(np.arange, box.start[dims], box.stop[dims])), shape)
    return tuple(np.unravel_index(flat.ravel(), source))
