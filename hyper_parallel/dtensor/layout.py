"""Which part of a whole tensor each rank holds. It is recorded beside a parameter, which stays a native leaf."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.platform import Group, Shape, Tensor, memory, ops
from hyper_parallel.platform.common.collectives import chunk_ranges

LAYOUT = "_hyper_parallel_layout"


@dataclass(frozen=True)
class Split:
    """One cut among the ranks of a 1-D mesh. With no `dim`, they all hold the same values."""

    mesh: DeviceMesh
    dim: int | None = None
    # Each rank's run along `dim`, within what the earlier cuts left. They ascend; equal ones are replicas.
    ranges: tuple[range, ...] = ()

    @property
    def is_first_replica(self) -> bool:
        index = self.mesh.get_local_rank()
        return index == (0 if self.dim is None else self.ranges.index(self.ranges[index]))


@dataclass(frozen=True)
class Layout:
    """A whole tensor's shape, and the cuts that lead to this rank's part, in the order they were made.

    A scalar is cut as if it had shape (1,). The tensor that stores a part may have extra rows at its end: this
    padding never counts. Ranks outside the meshes of `splits` may hold the same tensor, or another (a pipeline).
    """

    shape: Shape
    splits: tuple[Split, ...] = ()

    def replicated(self, mesh: DeviceMesh) -> Layout:
        return Layout(self.shape, (*self.splits, Split(mesh)))

    def split(self, mesh: DeviceMesh, dim: int, ranges: Sequence[range] | None = None) -> Layout:
        """This rank's part cut again along `dim`, by default into chunks."""
        ranges = chunk_ranges((self.local_shape or (1,))[dim], mesh.size()) if ranges is None else ranges
        return Layout(self.shape, (*self.splits, Split(mesh, dim, tuple(ranges))))

    @cached_property
    def box(self) -> tuple[slice, ...]:
        """Where this rank's part lies in the whole."""
        runs = [range(length) for length in self.shape or ((1,) if self.is_split else ())]
        for split in self.splits:
            if split.dim is not None:
                own, start = split.ranges[split.mesh.get_local_rank()], runs[split.dim].start
                runs[split.dim] = range(start + own.start, start + own.stop)
        return tuple(slice(run.start, run.stop) for run in runs)

    @cached_property
    def local_shape(self) -> Shape:
        """Without padding."""
        return tuple(run.stop - run.start for run in self.box)

    @cached_property
    def local_count(self) -> int:
        return math.prod(self.local_shape)

    @cached_property
    def is_first_replica(self) -> bool:
        """True on exactly one of the ranks of `splits` that hold each element: the one that counts or saves it."""
        return all(split.is_first_replica for split in self.splits)

    @cached_property
    def is_split(self) -> bool:
        """Also in a group of one."""
        return any(split.dim is not None for split in self.splits)

    @cached_property
    def cutting_groups(self) -> tuple[Group, ...]:
        """The groups whose ranks hold different parts."""
        return tuple(s.mesh.get_group() for s in self.splits if s.dim is not None and s.mesh.size() > 1)

    def trim(self, stored: Tensor) -> Tensor:
        """The values of a contiguous stored part without its padding, over the same memory and with no history."""
        return memory.alias(stored, self.local_shape)

    def cut(self, whole: Tensor) -> Tensor:
        """A copy of this rank's part of the whole, without padding."""
        if not self.local_count:
            return memory.zeros(self.local_shape, memory.dtype_name(whole), memory.device_of(whole))
        part = memory.alias(whole)
        if self.box and not self.shape:
            part = part.reshape((1,))
        for dim, run in enumerate(self.box):
            if run.stop - run.start != part.shape[dim]:
                part = ops.narrow(part, dim, run.start, run.stop - run.start)
        return memory.copy(part)

    def __deepcopy__(self, memo: object) -> Layout:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A sharded parameter cannot be pickled: one rank's part would be stored as the whole. Use "
            "hyper_parallel.full_state_dict(model), or hyper_parallel.save_checkpoint."
        )


def layout_of(parameter: Tensor) -> Layout | None:
    """None for a parameter that every rank holds whole."""
    layout: Layout | None = vars(parameter).get(LAYOUT)
    return layout


def set_layout(parameter: Tensor, layout: Layout) -> None:
    vars(parameter)[LAYOUT] = layout
