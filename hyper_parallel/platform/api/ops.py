"""The role that computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from hyper_parallel.platform.api.tensor import T


class Ops(Protocol[T]):
    """Differentiable maths. No op changes its arguments [layout.no-alias]."""

    def cast(self, tensor: T, dtype: str) -> T:
        """May return the argument itself, if it has that dtype."""

    def cat(self, tensors: Sequence[T], dim: int) -> T: ...

    def narrow(self, tensor: T, dim: int, start: int, length: int) -> T: ...

    def transpose(self, tensor: T, first: int, second: int) -> T: ...

    def norm(self, tensors: Sequence[T], order: float) -> T:
        """The norm, of positive or infinite order, of all their elements together, as a float32 scalar.

        It is not differentiable. NaN in any element gives NaN.
        """

    def clamp_max(self, tensor: T, limit: float) -> T:
        """NaN stays NaN."""
