"""A layer's sizes on the first tensor-parallel rank, in elements. Memory, traffic and operations follow from them."""

from __future__ import annotations

from typing import NamedTuple

from hyper_parallel.platform import Shape


class PerToken(NamedTuple):
    whole: int  # for each token that attention sees
    own: int = 0  # for each that the rank holds between blocks: fewer, under sequence parallelism


class AttentionSizes(NamedTuple):
    weights: tuple[Shape, ...]
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    saved: PerToken  # for backward
    outputs: PerToken  # of its layers with weights, but for the last
    inputs: tuple[int, ...]  # the width of each tensor that its column-wise layers take
    summed: tuple[tuple[int, int], ...] = ()  # each module whose gradients are summed, and over how many ranks
    unsplit: tuple[int, ...] = ()  # each whose gradients are summed only under sequence parallelism
    shared: tuple[int, ...] = ()  # the width of each other tensor that the heads of all ranks read


class FeedForwardSizes(NamedTuple):
    dense: int  # the inner width of what all tokens pass: beside experts, that of the shared one
    has_bias: bool = False
    experts: int = 0
    top_k: int = 0
    expert_size: int = 0

    def weights(self, width: int) -> list[Shape]:
        """All but the experts."""
        shapes: list[Shape] = [(self.experts, width)] if self.experts else []
        if inner := self.dense:
            shapes += [(inner, width), (inner, width), (width, inner)] + [(inner,), (inner,), (width,)] * self.has_bias
        return shapes

    def expert_weights(self, width: int, ep: int = 1) -> list[Shape]:
        return [(self.experts // ep * width, self.expert_size)] * 3 if self.experts else []


def first_run(length: int, ranks: int) -> int:
    return -(-length // ranks)


def near(size: int, wanted: int, divisor: int) -> int:
    """A size of about `wanted` that leaves the same remainder, unless `size` is smaller."""
    return min(size, -(-wanted // divisor) * divisor + size % divisor)
