"""An embedding with a row for padding."""

from __future__ import annotations

from hyper_parallel.nn.layer import Init
from hyper_parallel.nn.weights import Embedding
from hyper_parallel.platform import Tensor, autograd, memory, ops


class PaddedEmbedding(Embedding):
    """Looking up the row `padding_idx` gives it no gradient, as in torch. A head that is tied to it still does."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int, *, init: Init | None = None) -> None:
        super().__init__(num_embeddings, embedding_dim, init=init)
        self.padding_idx = padding_idx % num_embeddings

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input)
        if not autograd.is_recording():
            return rows
        return ops.where(ops.equal(input, self.padding_idx).reshape((*input.shape, 1)), memory.alias(rows), rows)
