"""The part of `Ops` that a mixture of experts needs."""

from __future__ import annotations

from typing import Protocol

from hyper_parallel.platform.api.tensor import T


class ExpertOps(Protocol[T]):
    """None of these waits for the device, but for a grouped product that has no kernel.

    Groups of rows lie end to end: group g stops before row `ends[g]`, and the last one at the last row. A group may be
    empty, unless the caller says that all are `filled`.
    """

    def topk(self, tensor: T, k: int) -> tuple[T, T]:
        """The largest values along the last dim, in falling order, and their indices."""

    def argsort(self, tensor: T) -> T:
        """Ascending and stable, along the last dim."""

    def bincount(self, keys: T, bins: int) -> T:
        """For [rows, n] keys below `bins`, how often each occurs in each row: [rows, bins]."""

    def searchsorted(self, ascending: T, values: T) -> T:
        """For each value, how many of `ascending` are at most as large. Both have one dim."""

    def group_by(self, keys: T, groups: int) -> tuple[T, T, T]:
        """For one dim of keys below `groups`: the stable order that sorts them, its inverse, and the groups' ends."""

    def permute_tokens(self, tokens: T, order: T, inverse: T, top_k: int) -> T:
        """From [tokens, width], a row for each choice of an expert: row r is token `order[r] // top_k`.

        `order` and `inverse` are what `group_by` gives for the flattened [tokens, top_k] choices.
        """

    def unpermute_tokens(self, rows: T, weights: T, order: T, inverse: T) -> T:
        """Back again: for each token, the sum of its rows times its `weights`, which are [tokens, top_k]."""

    @property
    def host_threads(self) -> int:
        """How many threads a CPU kernel of this rank may use."""

    def has_grouped_kernel(self, matrices: T) -> bool:
        """Whether one kernel multiplies by these [groups, k, n] matrices, in the dtype that a product would take now.

        It then serves both products below. Otherwise they read `ends` on the host, and loop.
        """

    def grouped_matmul(self, rows: T, matrices: T, ends: T, transpose_right: bool = False, filled: bool = False) -> T:
        """Each group of [rows, k] times its own of the [groups, k, n] matrices."""

    def grouped_outer(self, left: T, right: T, ends: T, filled: bool = False) -> T:
        """For each group of [rows, k] and [rows, n], left.T @ right: [groups, k, n]. It is not differentiable."""
