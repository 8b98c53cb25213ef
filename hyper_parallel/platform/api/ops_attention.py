"""The part of `Ops` that attends."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

from hyper_parallel.platform.api.tensor import T

UNSEEN = -1e30  # the log-sum-exp of a query that sees no key; -inf would make NaN when two of them are merged
AttentionKernel = Literal["banded", "causal", "composed"]


class Band(NamedTuple):
    """Query i sees key j only if low <= j - i <= high. None is no bound."""

    low: int | None = None
    high: int | None = None


OPEN, CAUSAL = Band(), Band(high=0)


class AttentionOps(Protocol[T]):
    def attention(
        self, query: T, key: T, value: T, mask: T | None = None, causal: bool = False, scale: float | None = None
    ) -> T:
        """Scaled dot-product attention on [batch, heads, seq, head_dim].

        With fewer key heads, each serves a run of query heads. `mask` is boolean, True where a query may look, and
        broadcasts to [batch, heads, queries, keys]. `causal` also hides key j from query i when j > i. A query that
        sees no key gives zeros. `scale` defaults to head_dim ** -0.5.
        """

    def attention_block(
        self, query: T, key: T, value: T, scale: float, mask: T | None = None, band: Band = OPEN
    ) -> tuple[T, T]:
        """Attention to some of the keys, and the log-sum-exp of each query's scores, by which such blocks merge.

        The arguments are as for `attention`, but hold elements and carry no history. The output may have a wider dtype
        than they. The log-sum-exp is [batch, heads, queries, 1] in float32 at least, and `UNSEEN` where no key is seen.
        """

    def attention_block_backward(
        self,
        grad: T,
        query: T,
        key: T,
        value: T,
        output: T,
        logsumexp: T,
        scale: float,
        mask: T | None = None,
        band: Band = OPEN,
    ) -> tuple[T, T, T]:
        """This block's terms of the gradients of queries, keys and values, perhaps in a wider dtype.

        `output`, its `grad` and `logsumexp` are those of all blocks merged. The first two have the queries' dtype.
        """

    def attention_kernel(self, query: T, value: T) -> AttentionKernel:
        """What a block of such tensors can do in memory that grows only with its length, if it has no `mask`.

        "banded": any band that leaves no query or key out, on no more queries than keys. "causal": the band `CAUSAL`.
        Both take `OPEN`. "composed": nothing, for it holds all the scores.
        """
