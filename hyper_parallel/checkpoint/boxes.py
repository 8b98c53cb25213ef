"""Arithmetic on boxes: the rectangular parts of a tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hyper_parallel.platform import Shape
from hyper_parallel.transport.arrays import Array

MAX_CUT_DIMS = 8


class Box(NamedTuple):
    start: tuple[int, ...]
    stop: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def shape(self) -> Shape:
        return tuple(stop - start for start, stop in zip(self.start, self.stop))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: Box) -> Box | None:
        common = Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))
        return common if all(length > 0 for length in common.shape) else None

    def within(self, outer: Box) -> Box:
        """The same box, counted from the corner of `outer`."""
        return Box(*(tuple(at - origin for at, origin in zip(corner, outer.start)) for corner in self))

    def of(self, array: Array) -> Array:
        """A view, of a scalar too."""
        view: Array = array[(*map(slice, self.start, self.stop), ...)]
        return view


def bands(box: Box, most: int) -> Iterator[Box]:
    """Cut a box into runs of at most `most` elements that follow each other in its row-major order."""
    shape = box.shape
    if box.size <= most:
        yield from [box] if box.size else []
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= most)
    step = most // math.prod(shape[dim + 1 :])
    for outer in itertools.product(*map(range, box.start[:dim], box.stop[:dim])):
        for start in range(box.start[dim], box.stop[dim], step):
            stop = min(start + step, box.stop[dim])
            yield Box((*outer, start, *box.start[dim + 1 :]), (*(i + 1 for i in outer), stop, *box.stop[dim + 1 :]))


def spans(shape: Shape, box: Box, gap: int) -> Iterator[tuple[int, Box]]:
    """Contiguous runs of a row-major array that cover `box`, each as its first element and its own box.

    Reading many short runs is slow, so rows are taken whole where that adds no more than `gap` elements to each.
    """
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    wanted = box.shape
    if not shape:
        yield 0, box
        return
    dim = next(dim for dim in range(len(shape)) if strides[dim] - math.prod(wanted[dim + 1 :]) <= gap)
    for outer in itertools.product(*map(range, box.start[:dim], box.stop[:dim])):
        start = (*outer, box.start[dim], *[0] * (len(shape) - dim - 1))
        stop = (*(i + 1 for i in outer), box.stop[dim], *shape[dim + 1 :])
        yield sum(at * stride for at, stride in zip(start, strides)), Box(start, stop)


def tile_exactly(shape: Shape, starts: Array, stops: Array) -> bool:
    """Whether boxes, one to a row, cover each element once. No two boxes are compared.

    A box is the sum of the quadrants at its corners, with alternating signs. So the boxes add up to the whole just if
    all their corners cancel against each other and the whole's.
    """
    if not math.prod(shape):
        return len(starts) == 0
    if not len(starts) or (starts < 0).any() or (stops <= starts).any() or (stops > shape).any():
        return False
    cut = np.flatnonzero(((starts != 0) | (stops != shape)).any(axis=0))
    if not 0 < len(cut) <= MAX_CUT_DIMS:
        return len(starts) == 1 and not len(cut)
    low, high = np.vstack([starts, [0] * len(shape)])[:, cut], np.vstack([stops, shape])[:, cut]
    weights = np.append(np.ones(len(starts), np.int64), -1)
    choices = list(itertools.product((False, True), repeat=len(cut)))
    corners = np.concatenate([np.where(choice, high, low) for choice in choices])
    signs = np.concatenate([weights * (-1) ** sum(choice) for choice in choices])
    order = np.lexsort(corners.T)
    firsts = np.flatnonzero(np.append(True, np.diff(corners[order], axis=0).any(axis=1)))
    return not np.add.reduceat(signs[order], firsts).any()
