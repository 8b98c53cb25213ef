"""Lets one of our own models take whole rows, and give whole logits or their loss, however it is split."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hyper_parallel.context_parallel.tokens import Arrangement, shard_sequence
from hyper_parallel.core.axes import Axes
from hyper_parallel.core.wrap import Method
from hyper_parallel.dtensor import Replicate, Shard
from hyper_parallel.dtensor.redistribute import gather_from_sequence_parallel_region, redistribute_along
from hyper_parallel.models.llama import IGNORED, Llama, mean_loss, shifted
from hyper_parallel.nn import AttentionMask
from hyper_parallel.platform import Tensor, get_platform, memory, ops
from hyper_parallel.platform.common.collectives import filled_ranges
from hyper_parallel.tensor_parallel.fused_loss import HeadInputs, fusing
from hyper_parallel.tensor_parallel.vocabulary import vocab_parallel_cross_entropy


class SplitOutput:
    """Its logits are gathered when they are first read."""

    def __init__(self, loss: Tensor, gather: Callable[[], Tensor | None]) -> None:
        self.loss, self._gather = loss, gather

    @functools.cached_property
    def logits(self) -> Tensor | None:
        return self._gather()

    def __getitem__(self, index: int) -> Tensor | None:
        value: Tensor | None = getattr(self, ("loss", "logits")[index])
        return value


@dataclass(frozen=True)
class WholeRows:
    axes: Axes
    fuses: bool

    def __call__(
        self,
        model: Llama,
        call: Method,
        /,
        inputs: Tensor,
        position_ids: Tensor | None = None,
        mask: AttentionMask | None = None,
        dropout_keys: Tensor | None = None,
        *,
        labels: Tensor | None = None,
    ) -> Any:
        length, cp = inputs.shape[1], self.axes.cp
        held = Arrangement.of(length, cp.size() if cp else 1, balanced=True)
        if position_ids is None:
            position_ids = memory.arange(0, length, memory.device_of(inputs))
        if mask is not None and cp:
            unrouted = None if mask.unrouted is None else mask.unrouted.take(held.positions(cp.get_local_rank()), 1)
            mask = replace(
                mask, document_ids=self._own(mask.document_ids), padding=self._own(mask.padding), unrouted=unrouted
            )
        with fusing(model if self.fuses and labels is not None else None):
            logits = call(self._own(inputs), self._own(position_ids), mask, self._own(dropout_keys))
        gather = partial(self._whole, logits, held, model.config.vocab_size)
        if labels is None:
            return gather()
        targets = shifted(labels)
        return SplitOutput(mean_loss(model, self._summed_loss(logits, self._own(targets), model), targets), gather)

    def _own(self, whole: Tensor | None) -> Any:
        return whole if whole is None or not self.axes.cp else shard_sequence(whole, self.axes.cp, -1, balanced=True)

    def _summed_loss(self, logits: Tensor | HeadInputs, targets: Tensor, model: Llama) -> Tensor:
        tp, cp = self.axes.tp, self.axes.cp
        if isinstance(logits, HeadInputs):
            total = logits.loss(targets, IGNORED)
        elif tp:
            total = vocab_parallel_cross_entropy(
                logits, targets, tp, reduction="sum", vocab_size=model.config.vocab_size
            )
        else:
            total = ops.cross_entropy(logits, targets, IGNORED)
        return (
            get_platform().differentiable_all_reduce(total.reshape((1,)), group=cp.get_group()).reshape(())
            if cp
            else total
        )

    def _whole(self, logits: Tensor | HeadInputs, held: Arrangement, width: int) -> Tensor | None:
        if isinstance(logits, HeadInputs):
            return None
        tp, cp, doing = self.axes.tp, self.axes.cp, "gathering the logits"
        if tp:
            logits = redistribute_along(
                tp.get_group(), Shard(2), Replicate(), filled_ranges(width, tp.size()), (), doing
            )(logits)
        if cp:
            logits = held.in_position_order(
                gather_from_sequence_parallel_region(cp.get_group(), 1, held.slots, doing)(logits), 1
            )
        return logits
