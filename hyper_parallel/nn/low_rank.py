"""What a LoRA adapter adds to a linear layer's output."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hyper_parallel.nn.layer import Init
from hyper_parallel.platform import Tensor, memory, ops

DROPOUT_KEYS = "_hyper_parallel_dropout_keys"  # on an adapted layer, while a forward that was given some runs


class LowRank(NamedTuple):
    """The settings of one layer's adapter."""

    scale: float
    dropout: float
    init: Init


class Term(NamedTuple):
    """`scale * dropout(input) @ a.T @ b.T`, computed in the dtype of the factors."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    dropout: Callable[[Tensor], Tensor] | None = None

    def added_to(self, output: Tensor, input: Tensor) -> Tensor:
        input = ops.cast(input, memory.dtype_name(self.a))
        narrow = ops.linear(input if self.dropout is None else self.dropout(input), self.a)
        return output + ops.cast(ops.linear(narrow * self.scale, self.b), memory.dtype_name(output))
