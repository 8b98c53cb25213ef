"""The part of attention that mixes positions, as a module of its own so that context parallel can replace it."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

import numpy as np

from hyper_parallel.nn.layer import Layer
from hyper_parallel.platform import Tensor, memory, ops


@dataclass(frozen=True, eq=False)
class AttentionMask:
    """Which keys a query sees, as rules. Unlike a dense mask, they can follow a sequence that is cut among ranks."""

    causal: bool = True
    window: int | None = None  # only keys fewer than this many positions away
    document_ids: Tensor | None = None  # [batch, seq]: only keys of the query's own document
    padding: Tensor | None = None  # [batch, seq], boolean: True for a token that nobody sees

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError(f"An attention window must hold at least 1 position, not {self.window}.")

    def dense(self, length: int, device: str) -> Tensor | None:
        """All rules but `causal`, as a boolean tensor that is True where a query may look. None if there are none."""
        rules = []
        if self.window is not None and self.window < length:
            reach = np.tri(length, k=self.window - 1, dtype=bool)
            rules.append(memory.from_numpy((reach & reach.T)[None, None], device))
        if (ids := self.document_ids) is not None:
            rules.append(ops.equal(ids.reshape((-1, 1, length, 1)), ids.reshape((-1, 1, 1, length))))
        if self.padding is not None:
            rules.append(~self.padding.reshape((-1, 1, 1, length)))
        return functools.reduce(operator.and_, rules) if rules else None


class AttentionCore(Layer):
    """Attention on [batch, heads, seq, head_dim], with as many key heads or fewer. It is causal by default."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask | None = None) -> Tensor:
        mask = mask or AttentionMask()
        dense = mask.dense(key.shape[2], memory.device_of(query))
        return ops.attention(query, key, value, dense, mask.causal)
