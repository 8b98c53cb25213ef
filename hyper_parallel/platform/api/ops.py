"""The role that computes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from hyper_parallel.platform.api.ops_attention import AttentionOps
from hyper_parallel.platform.api.ops_experts import ExpertOps
from hyper_parallel.platform.api.tensor import T


class AdamWStep(NamedTuple):
    step: int  # 1 for the first
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Ops(AttentionOps[T], ExpertOps[T], Protocol[T]):
    """Differentiable maths [ops.as-defined]. No op changes its arguments [layout.no-alias], but for AdamW's update.

    Indices are int64. A tensor with no rows is fine: it stays in the graph, and what met it gets zero gradients.
    From `linear` on, each is one fused kernel where the framework has one for the device.
    """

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

    def split(self, tensor: T, sizes: Sequence[int], dim: int) -> Sequence[T]: ...

    def pad(self, tensor: T, dim: int, before: int, after: int, value: float = 0) -> T: ...

    def sum(self, tensor: T, dim: int | None = None, keepdim: bool = False) -> T:
        """Over all elements if `dim` is None. Booleans are counted in int64."""

    def mean(self, tensor: T, dim: int | None = None, keepdim: bool = False) -> T: ...

    def max(self, tensor: T, dim: int, keepdim: bool = False) -> T:
        """The values only."""

    def exp(self, tensor: T) -> T: ...

    def log(self, tensor: T) -> T: ...

    def cos(self, tensor: T) -> T: ...

    def sin(self, tensor: T) -> T: ...

    def sigmoid(self, tensor: T) -> T: ...

    def tanh(self, tensor: T) -> T: ...

    def softmax(self, tensor: T, dim: int) -> T: ...

    def logsumexp(self, tensor: T, dim: int, keepdim: bool = False) -> T: ...

    def equal(self, tensor: T, other: T | float) -> T:
        """Elementwise. The other comparisons, and `&`, `|` and `~`, are the tensor's operators."""

    def where(self, condition: T, chosen: T, otherwise: T | float) -> T:
        """All three broadcast. The result has the dtype of `chosen`."""

    def matmul(self, left: T, right: T, transpose_right: bool = False) -> T:
        """Over the last two dims. The dims before them must be equal."""

    def index_select(self, tensor: T, dim: int, indices: T) -> T:
        """`indices` has one dim."""

    def take_along_dim(self, tensor: T, indices: T, dim: int) -> T:
        """`indices` has the shape of `tensor`, except along `dim`."""

    def index_add(self, tensor: T, indices: T, rows: T) -> T:
        """A new tensor with `rows[i]` added to row `indices[i]`. Indices may repeat."""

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

    def cross_entropy(self, logits: T, labels: T, ignore_index: int = -100) -> T:
        """The float32 sum, not the mean, of the losses of [..., classes] logits whose label is not ignored."""

    def adamw(
        self,
        parameters: Sequence[T],
        grads: Sequence[T],
        exp_avgs: Sequence[T],
        exp_avg_sqs: Sequence[T],
        step: AdamWStep,
    ) -> None:
        """One step of torch's AdamW, in place [layout.write-through] and unrecorded. Gradients are left unchanged.

        The parameters lie on one device. It computes in the dtype of the moments, which is float32 or float64.
        """

    @property
    def slow_on_host(self) -> Collection[str]:
        """The members that a one-thread kernel beats on this framework's CPU."""
