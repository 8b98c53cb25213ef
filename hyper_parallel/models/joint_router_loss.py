"""Mixtral's balance loss, which takes the tokens of all layers as one batch. So it is no sum of the layers' own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from hyper_parallel.expert_parallel.balancing import routers_of
from hyper_parallel.expert_parallel.router import TINY, Router
from hyper_parallel.expert_parallel.tally import Routed
from hyper_parallel.platform import Module, Tensor, get_platform, memory, ops
from hyper_parallel.platform.common.collectives import all_reduce

Heard = list[tuple[Router, Routed]]


class Sums(NamedTuple):
    """Over this rank's tokens in the layers so far: [sequences, experts]."""

    scores: Tensor
    counts: Tensor

    @staticmethod
    def handed_over(values: Sequence[object]) -> Sums:
        if len(values) != 2 or not all(map(memory.is_tensor, values)):
            raise TypeError(
                "With router_aux_loss_scope 'model', a part of a MoE takes all that the one before it returns: the "
                "hidden states, and two sums for the router loss. Pass the whole tuple on."
            )
        scores, counts = cast(Sequence[Tensor], values)
        return Sums(ops.cast(scores, "float32"), counts)

    @staticmethod
    def of(heard: Heard, earlier: Sums | None) -> Sums:
        if not heard:  # a part without experts, between two that have them. Its outputs must be its own tensors
            assert earlier is not None
            return Sums(earlier.scores + 0, earlier.counts + 0)
        (router, first), calls = heard[0], [routed for _, routed in heard]
        shape = len(calls), *first.logits.shape
        scores = router.options.scores(ops.cat([routed.logits for routed in calls], 0).reshape(shape))
        if router.options.score_function != "softmax":
            scores = scores / (ops.sum(scores, -1, keepdim=True) + TINY)
        scores = ops.sum(scores, 0)
        scores = ops.sum(scores if first.counted is None else ops.where(first.counted, scores, 0.0), 1)
        counts = ops.sum(ops.cat([routed.counts for routed in calls], 0).reshape((len(calls), *scores.shape)), 0)
        return Sums(scores, counts) if earlier is None else Sums(scores + earlier.scores, counts + earlier.counts)


@contextlib.contextmanager
def listening_to(model: Module) -> Iterator[Heard]:
    heard: Heard = []
    routers = [router for _, router in routers_of(model)]
    for router in routers:
        router.listener = heard.append
    try:
        yield heard
    finally:
        for router in routers:
            router.listener = None


def add_joint_loss(heard: Heard, earlier: Sums | None, weight: float) -> None:
    """To what `router_loss` will return: the mean over the sequences of what transformers gives for each alone."""
    (scores, counts), (router, last) = Sums.of(heard, earlier), heard[-1]
    if router.sequence_mesh is not None:
        scores = get_platform().differentiable_all_reduce(scores, router.sequence_mesh.get_group())
        counts = all_reduce(counts, router.sequence_mesh.get_group(), "counting routed tokens")
    counts, (sequences, experts) = ops.cast(counts, "float32"), scores.shape
    chosen = ops.sum(counts, 1, keepdim=True)
    tokens = ops.where(chosen > 0, chosen / router.options.top_k, 1.0)  # a sequence of padding alone adds nothing
    factors = counts * (weight * experts / sequences) / (tokens * tokens)
    cast(list[Tensor], last.joint_losses).append(ops.sum(scores * factors))
