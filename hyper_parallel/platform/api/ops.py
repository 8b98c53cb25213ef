"""The role that computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from hyper_parallel.platform.api.ops_layers import LayerOps
from hyper_parallel.platform.api.ops_optimizer import OptimizerOps
from hyper_parallel.platform.api.tensor import T


class Ops(LayerOps[T], OptimizerOps[T], Protocol[T]):
    """Differentiable maths. No op changes its arguments [layout.no-alias], but for the optimizer's update.

    Indices are int64. A tensor with no rows is fine: it stays in the graph, and what met it gets zero gradients.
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

    def topk(self, tensor: T, k: int) -> tuple[T, T]:
        """The largest values along the last dim, in falling order, and their indices."""

    def argsort(self, tensor: T) -> T:
        """Ascending and stable, along the last dim."""
