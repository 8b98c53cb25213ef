"""The part of `Ops` that a mixture of experts needs."""

from __future__ import annotations

from typing import Protocol

from hyper_parallel.platform.api.tensor import T


class ExpertOps(Protocol[T]):
    def topk(self, tensor: T, k: int) -> tuple[T, T]:
        """The largest values along the last dim, in falling order, and their indices."""

    def argsort(self, tensor: T) -> T:
        """Ascending and stable, along the last dim."""
