"""The part of `Ops` that attends."""

from __future__ import annotations

from typing import Protocol

from hyper_parallel.platform.api.tensor import T


class AttentionOps(Protocol[T]):
    def attention(
        self, query: T, key: T, value: T, mask: T | None = None, causal: bool = False, scale: float | None = None
    ) -> T:
        """Scaled dot-product attention on [batch, heads, seq, head_dim].

        With fewer key heads, each serves a run of query heads. `mask` is boolean, True where a query may look, and
        broadcasts to [batch, heads, queries, keys]. `causal` also hides key j from query i when j > i. A query that
        sees no key gives zeros. `scale` defaults to head_dim ** -0.5.
        """
