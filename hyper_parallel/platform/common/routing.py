"""Tokens to their experts and back, in the ops that both backends have."""

from __future__ import annotations

from typing import Any, Generic, cast

from hyper_parallel.platform import platform_of
from hyper_parallel.platform.api import T
from hyper_parallel.platform.common.collectives import LinearMap


class TokenRouting(Generic[T]):
    """Each backward is a selection too. The framework's would be a scatter: slower, and on a GPU not repeatable."""

    def permute_tokens(self, tokens: T, order: T, inverse: T, top_k: int) -> T:
        if tokens.ndim != 2:
            raise ValueError(f"Tokens have the shape [tokens, width], not {tuple(tokens.shape)}.")
        _check_order(order, inverse, tokens.shape[0] * top_k)
        ops, shape = platform_of(tokens).ops, (tokens.shape[0], top_k, tokens.shape[1])
        spread = LinearMap(
            lambda tokens: ops.index_select(tokens, 0, cast(Any, order) // top_k),
            lambda grad: ops.sum(ops.index_select(grad, 0, inverse).reshape(shape), 1),
        )
        return cast(T, spread(tokens))

    def unpermute_tokens(self, rows: T, weights: T, order: T, inverse: T) -> T:
        if rows.ndim != 2 or weights.ndim != 2 or rows.shape[0] != weights.shape[0] * weights.shape[1]:
            raise ValueError(
                f"Rows of shape {tuple(rows.shape)} do not fit weights of shape {tuple(weights.shape)}. Give "
                "[tokens x top_k, width] and [tokens, top_k]."
            )
        _check_order(order, inverse, rows.shape[0])
        ops = platform_of(rows).ops
        back = LinearMap(lambda rows: ops.index_select(rows, 0, inverse), lambda grad: ops.index_select(grad, 0, order))
        by_token = back(rows).reshape((*weights.shape, rows.shape[1]))
        return cast(T, ops.sum(by_token * weights.reshape((*weights.shape, 1)), 1))


def _check_order(order: T, inverse: T, choices: int) -> None:
    if not tuple(order.shape) == tuple(inverse.shape) == (choices,):
        raise ValueError(
            f"{choices} choices need an order and an inverse of that length, as `group_by` gives them, not shapes "
            f"{tuple(order.shape)} and {tuple(inverse.shape)}."
        )
