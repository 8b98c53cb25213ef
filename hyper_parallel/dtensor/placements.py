"""How a tensor lies along one dimension of a mesh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Shard:
    """Each rank holds a run of the tensor along `dim`, cut as `torch.chunk` cuts: the last may be short or empty."""

    dim: int


@dataclass(frozen=True)
class Replicate:
    """Each rank holds the same values."""


@dataclass(frozen=True)
class Partial:
    """The ranks' values have yet to be reduced."""

    reduce_op: str = "sum"


Placement: TypeAlias = Shard | Replicate | Partial
