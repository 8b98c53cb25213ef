"""How a tensor lies along one dimension of a mesh."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

REDUCE_OPS = ("sum", "avg", "max", "min")
_TORCH_PLACEMENTS = "torch.distributed.tensor.placement_types"


class _Placement:
    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)


@dataclass(frozen=True)
class Shard(_Placement):
    """Each rank holds a run of the tensor along `dim`, cut as `torch.chunk` cuts: the last may be short or empty."""

    dim: int

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int) or isinstance(self.dim, bool):
            raise TypeError(f"Shard takes the index of a tensor dimension, such as Shard(0), not {self.dim!r}.")


@dataclass(frozen=True)
class Replicate(_Placement):
    """Each rank holds the same values."""


@dataclass(frozen=True)
class Partial(_Placement):
    """The ranks' values have yet to be reduced."""

    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_op not in REDUCE_OPS:
            raise ValueError(f"Partial reduces by {', '.join(map(repr, REDUCE_OPS))}, not by {self.reduce_op!r}.")


Placement: TypeAlias = Shard | Replicate | Partial


def is_placement(p: object) -> bool:
    """Whether it is ours or torch's, of any kind."""
    theirs = sys.modules.get(_TORCH_PLACEMENTS)
    return isinstance(p, _Placement) or (theirs is not None and isinstance(p, theirs.Placement))


def as_placement(p: object) -> Placement:
    """Ours as it is, or the equal of one of torch's."""
    if isinstance(p, (Shard, Replicate, Partial)):  # torch 2.9 cannot compile a test against `Placement`
        return p
    # By exact type: torch's subclasses, such as its strided shard, mean something else.
    if theirs := sys.modules.get(_TORCH_PLACEMENTS):
        given: Any = p
        if type(p) is theirs.Shard:
            return Shard(given.dim)
        if type(p) is theirs.Replicate:
            return Replicate()
        if type(p) is theirs.Partial:
            return Partial(given.reduce_op)
    raise TypeError(f"A placement is hyper_parallel's Shard(dim), Replicate() or Partial(), or torch's, not {p!r}.")


def checked_placement(placement: Placement, ndim: int) -> Placement:
    """With a negative `Shard.dim` counted from the end of a tensor of `ndim` dimensions."""
    placement = as_placement(placement)
    if not isinstance(placement, Shard) or 0 <= placement.dim < ndim:
        return placement
    if not -ndim <= placement.dim < 0:
        raise ValueError(f"{placement} is out of range for a tensor of {ndim} dimensions.")
    return Shard(placement.dim + ndim)


def checked_placements(placements: Sequence[Placement] | None, mesh_ndim: int, ndim: int) -> tuple[Placement, ...]:
    """None stands for Replicate everywhere."""
    if placements is None:
        return (Replicate(),) * mesh_ndim
    if not isinstance(placements, Sequence) or len(placements) != mesh_ndim:
        raise ValueError(f"Give a list of {mesh_ndim} placements, one for each mesh dimension, not {placements!r}.")
    checked = tuple(checked_placement(placement, ndim) for placement in placements)
    if not commute(checked):
        raise ValueError(f"The value of {checked} would depend on which is reduced first. Reduce one of them now.")
    return checked


def commute(placements: Sequence[Placement]) -> bool:
    """Whether their reductions give one result in any order."""
    return len({p.reduce_op.replace("avg", "sum") for p in placements if isinstance(p, Partial)}) <= 1
