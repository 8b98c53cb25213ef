"""Where the tensors of one collective lie in the bytes that travel. Worked out once for each set of sizes.

A *parcel* holds one piece of every tensor. Its *bundles* are the small pieces of each dtype together, and each large
piece alone. Pieces are aligned, so a parcel that has been reduced is the result as it stands.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.transport.arrays import Array, DType
from hyper_parallel.transport.pool import aligned, pack_offsets
from hyper_parallel.transport.segments import block_size

LARGE_BYTES = 1 << 18  # from this size, handling a piece alone costs less than copying it next to others

Shape = tuple[int, ...]
Place = tuple[Shape, DType, int]  # of a result: shape, dtype and offset
Move = tuple[slice, slice]  # bytes: to, from
Recipe = list[tuple[int, Any]]  # runs to join: a tensor's number and a slice of it, or -1 and an array of zeros


class Bundle(NamedTuple):
    dtype: DType
    offset: int  # in the parcel, in bytes
    length: int  # in elements
    recipes: list[Recipe]  # for each of the runs that a tensor is cut into

    def within(self, parcel: Array) -> Array:
        return np.ndarray(self.length, self.dtype, parcel, self.offset)

    def runs(self, arrays: Sequence[Array], index: int) -> list[Array]:
        return [arrays[number][part] if number >= 0 else part for number, part in self.recipes[index]]

    def pack(self, arrays: Sequence[Array], index: int, parcel: Array) -> Array:
        """Copy run `index` of each array into its place."""
        packed: Array = np.ndarray(self.length, self.dtype, parcel, self.offset)
        recipe = self.recipes[index]
        if len(recipe) == 1:
            number, part = recipe[0]
            packed[...] = arrays[number][part] if number >= 0 else part
        else:
            np.concatenate(self.runs(arrays, index), out=packed)
        return packed

    def in_place(self, arrays: Sequence[Array], index: int) -> Array | None:
        """Run `index` with no copy, if it is all that this bundle holds."""
        recipe = self.recipes[index]
        number, part = recipe[0]
        return arrays[number][part] if number >= 0 and len(recipe) == 1 else None


class Plan:
    """Cuts tensors of `counts` elements into `runs` pieces of `shapes`. Elements beyond a tensor are zeros."""

    def __init__(self, shapes: Sequence[Shape], dtypes: Sequence[DType], counts: Sequence[int], runs: int):
        self.sizes = [math.prod(shape) for shape in shapes]
        self.counts, self.runs = counts, runs
        self.payload = sum(size * dtype.itemsize for size, dtype in zip(self.sizes, dtypes))
        self.digest = zlib.crc32(repr((self.sizes, [dtype.name for dtype in dtypes])).encode())
        self.bundles: list[Bundle] = []
        self.members: list[list[int]] = []  # of each bundle
        self.offsets, self.nbytes = [0] * len(shapes), 0
        for members in _sort_into_bundles(self.sizes, dtypes):
            self._add_bundle(members, dtypes[members[0]], counts, runs)
        self.block_size = block_size(self.nbytes)
        self.results: list[Place] = list(zip(shapes, dtypes, self.offsets))
        self.result_bytes = self.nbytes

    def _add_bundle(self, members: list[int], dtype: DType, counts: Sequence[int], runs: int) -> None:
        start, length = self.nbytes, 0
        recipes: list[Recipe] = [[] for _ in range(runs)]
        for number in members:
            size = self.sizes[number]
            room = aligned(size * dtype.itemsize)
            self.offsets[number], self.nbytes = self.nbytes, self.nbytes + room
            span = size if number == members[-1] else room // dtype.itemsize
            length += span
            for index, recipe in enumerate(recipes):
                present = min(size, max(0, counts[number] - index * size))
                if present:
                    recipe.append((number, slice(index * size, index * size + present)))
                if present < span:
                    recipe.append((-1, np.broadcast_to(np.zeros(1, dtype), span - present)))
        if length:
            self.bundles.append(Bundle(dtype, start, length, recipes))
            self.members.append(members)


class GatherPlan(Plan):
    """Joins the pieces of `ranks` ranks into wholes of `shapes`. Elements beyond a whole are dropped."""

    def __init__(self, shapes: Sequence[Shape], dtypes: Sequence[DType], sizes: Sequence[int], ranks: int):
        super().__init__([(size,) for size in sizes], dtypes, sizes, 1)
        starts, self.result_bytes = pack_offsets(shapes, dtypes)
        self.results = list(zip(shapes, dtypes, starts))
        # For each rank, the copies into the results: from each of its bundles, and from its parcel as a whole.
        self.moves = [
            [self._moves(members, index, self.offsets[members[0]]) for members in self.members]
            for index in range(ranks)
        ]
        self.all_moves = [self._moves(range(len(shapes)), index, 0) for index in range(ranks)]

    def _moves(self, numbers: Sequence[int], index: int, origin: int) -> list[Move]:
        moves = []
        for number in numbers:
            (shape, dtype, start), size = self.results[number], self.sizes[number]
            nbytes = min(size, math.prod(shape) - index * size) * dtype.itemsize
            target, source = start + index * size * dtype.itemsize, self.offsets[number] - origin
            if nbytes > 0:
                moves.append((slice(target, target + nbytes), slice(source, source + nbytes)))
        return moves


def unpack(moves: Sequence[Move], parcel: Array, results: Array) -> None:
    source, target = parcel.data, results.data  # slicing these costs half of what slicing arrays does
    for to, start in moves:
        target[to] = source[start]


def _sort_into_bundles(sizes: Sequence[int], dtypes: Sequence[DType]) -> list[list[int]]:
    bundles: dict[object, list[int]] = {}
    for number, (size, dtype) in enumerate(zip(sizes, dtypes)):
        bundles.setdefault(dtype.name if size * dtype.itemsize < LARGE_BYTES else number, []).append(number)
    return list(bundles.values())
