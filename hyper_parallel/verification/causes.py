"""Measures how far values are from the reference, and reads the likely cause from the way they differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hyper_parallel.transport.arrays import Array


class Copy(NamedTuple):
    """One rank's version of a tensor."""

    coordinate: Mapping[str, int]
    name: str
    values: Array


def distance(found: Array, expected: Array, floor: float = 0.0) -> float:
    """The norm of the difference over that of `expected`, whose elements count as `floor` large at least."""
    if found.shape != expected.shape:
        return math.inf
    is_same = found == expected  # also where both are infinite
    with np.errstate(invalid="ignore"):
        difference = _norm(np.where(is_same, 0, found.astype(np.float64) - expected))
    size = max(_norm(np.where(np.abs(expected) < 1e30, expected, 0)), floor * math.sqrt(expected.size))
    return 0.0 if difference == 0 else difference / size if size and math.isfinite(difference) else math.inf


def typical(arrays: Sequence[Array]) -> float:
    """The root mean square of all their elements."""
    return math.hypot(*map(_norm, arrays)) / math.sqrt(max(1, sum(array.size for array in arrays)))


@dataclass(frozen=True)
class Causes:
    axes: Mapping[str, int]  # the sizes of the mesh
    tolerance: float

    def of_values(self, found: Array, expected: Array) -> str | None:
        """What a single copy shows."""
        if found.shape != expected.shape:
            return f"its shape is {found.shape}, not {expected.shape}: it was cut without a layout that says how"
        if not np.isfinite(found).all():
            return "it holds NaN or infinity"
        if scaled := self.of_scale(found, expected):
            return scaled
        if found.size > 1 and self._agree(np.sort(found, None), np.sort(expected, None)):
            return "it holds the reference's values in another order: its parts are cut or joined wrongly"
        return None

    def of_scale(self, found: Array, expected: Array) -> str | None:
        if not (size := _norm(expected)) or not np.isfinite(found).all():
            return None
        ratio = float(np.vdot(found.astype(np.float64), expected)) / size**2
        if not ratio or not self._agree(found / ratio, expected):
            return None
        said = f"it is {float(f'{ratio:.4g}')} times the reference"
        for count in range(1, len(self._cutting) + 1):
            fits = [
                ("" if ratio > 1 else "1 over ") + "the size of " + " x ".join(map(repr, names))
                for names in itertools.combinations(self._cutting, count)
                if abs(max(ratio, 1 / ratio) / math.prod(self.axes[name] for name in names) - 1) < 3 * self.tolerance
            ]
            if fits and ratio > 0:
                return f"{said}: {', or '.join(fits)}"
        return said

    def of_copies(self, copies: Sequence[Copy], expected: Array) -> str | None:
        """What the ranks' copies of a gradient show together."""
        if any(copy.values.shape != expected.shape for copy in copies):
            return None
        by_name = {copy.name: copy.values for copy in copies}
        if len(by_name) > 1 and self._agree(np.sum(list(by_name.values()), 0), expected):
            return f"the tie is broken: {' and '.join(map(repr, by_name))} each get only their own part of it"
        for axis, along in self.lines(copies):
            if not all(self._agree(values, along[0]) for values in along):
                for verb, joined in ("summed", np.sum(along, 0)), ("averaged", np.mean(along, 0)):
                    if self._agree(joined, expected):
                        return f"it is never {verb} over {axis!r}: each rank holds only its own term"
                return f"the ranks of {axis!r} disagree on it: it is not reduced over them"
        return None

    def lines(self, copies: Sequence[Copy]) -> Iterator[tuple[str, list[Array]]]:
        """For each axis, the copies on the ranks that differ from the first copy's along it alone."""
        first = copies[0]
        for axis in self._cutting:
            along = [
                copy.values
                for copy in copies
                if copy.values.shape == first.values.shape
                and {**copy.coordinate, axis: 0} == {**first.coordinate, axis: 0}
            ]
            if len(along) > 1:
                yield axis, along

    @property
    def _cutting(self) -> list[str]:
        return [name for name, size in self.axes.items() if size > 1]

    def _agree(self, found: Array, expected: Array) -> bool:
        return distance(found, expected) <= self.tolerance


def _norm(array: Array) -> float:
    return float(np.linalg.norm(np.ravel(array).astype(np.float64)))
