"""The ops that a transformer's layers are made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from hyper_parallel.platform.api.tensor import Shape, T
from hyper_parallel.transport.arrays import Array


class LayerOps(Protocol[T]):
    """Each is one fused kernel where the framework has one for the device."""

    def lazy_parameter(self, shape: Shape, dtype: str, draw: Callable[[], Array]) -> tuple[T, bool]:
        """A parameter that costs no memory under `deferred_parameters`, and whether `draw` is its initializer.

        If not, the caller must write its values.
        """

    def linear(self, tensor: T, weight: T, bias: T | None = None) -> T:
        """`weight` is [out, in]."""

    def embedding(self, ids: T, weight: T) -> T: ...

    def rms_norm(self, tensor: T, weight: T, eps: float) -> T:
        """Over the last dim. The mean square is taken in float32 at least."""

    def swiglu(self, gate: T, up: T) -> T:
        """silu(gate) * up."""

    def rotary(self, tensor: T, cos: T, sin: T) -> T:
        """Rotate each pair (i, i + head_dim / 2) of [batch, heads, seq, head_dim].

        `cos` and `sin` are constants of shape [batch or 1, 1, seq, head_dim], whose two halves are equal.
        """

    def attention(
        self, query: T, key: T, value: T, mask: T | None = None, causal: bool = False, scale: float | None = None
    ) -> T:
        """Scaled dot-product attention on [batch, heads, seq, head_dim].

        With fewer key heads, each serves a run of query heads. `mask` is boolean, True where a query may look, and
        broadcasts to [batch, heads, queries, keys]. `causal` also hides key j from query i when j > i. A query that
        sees no key gives zeros. `scale` defaults to head_dim ** -0.5.
        """

    def cross_entropy(self, logits: T, labels: T, ignore_index: int = -100) -> T:
        """The float32 sum, not the mean, of the losses of [..., classes] logits whose label is not ignored."""
