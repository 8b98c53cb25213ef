"""Deals samples to steps and ranks. A sample's place depends on the seed and its global position only."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hyper_parallel.data.balance import Balance
from hyper_parallel.data.samples import Samples, laid_out
from hyper_parallel.nn import AttentionMask, dropout_keys
from hyper_parallel.platform import Tensor, memory
from hyper_parallel.transport.arrays import Array


@dataclass(frozen=True)
class MicroBatch:
    """Every tensor is [batch, seq]."""

    input_ids: Tensor
    labels: Tensor
    extras: dict[str, Any] = field(default_factory=dict)  # the model's keyword arguments
    place: tuple[int, int] | None = None  # in training: the step, and its first row's index in the global batch
    # Of those on an accelerator. `replace` drops it, since that may bring other labels.
    host_labels: Array | None = field(default=None, init=False)


@dataclass(frozen=True)
class Batch:
    """The counts are those of all ranks together."""

    micro_batches: list[MicroBatch]  # this rank's
    tokens: int  # labels that count
    fed: int = 0  # tokens that are not padding
    pairs: int = 0  # of a query and a key that it sees
    idle: int = 0  # this rank's last micro-batches, which it runs on padding only to keep in step with the others
    filled: float = 1.0  # the share of all ranks' rows that the batch's size takes up


@dataclass(frozen=True)
class Batches:
    """It has no position of its own: any step's batch can be had at any time. A rank reads only its own samples."""

    samples: Samples
    size: int  # samples in a step, over all ranks
    seed: int
    places: Array  # [micro-batch, row]: this rank's places in a batch. Those from `size` on are padding
    positions: Array | None  # of the tokens that this rank is given, if ranks cut the sequence
    has_dropout: bool
    device: str
    has_experts: bool = False
    limit: int | None = None  # samples in the whole run. Padding fills its last batch, so that all ranks run alike
    whole_rows: bool = False  # whether the model cuts the sequence itself. Then only the labels are cut
    balance: Balance | None = None
    ranks: int = 1  # that read different samples

    def at(self, step: int, position: int | None = None) -> Batch:
        """Steps count from 1. `position` is the number of samples before it, if earlier batches had another size."""
        start = (step - 1) * self.size if position is None else position
        stop = start + self.size if self.limit is None else min(start + self.size, self.limit)
        return self._batch(self.samples.chosen(np.arange(start, stop), self.seed), step)

    def once(self) -> Iterator[Batch]:
        """Each sample once, without dropout."""
        for start in range(0, count := len(self.samples), self.size):
            yield self._batch(np.arange(start, min(start + self.size, count)), None)

    def micro_batch(
        self,
        rows: Sequence[Sequence[Array]],
        is_packed: bool,
        keys: Array | None = None,
        place: tuple[int, int] | None = None,
    ) -> MicroBatch:
        """From each row's runs of tokens. `keys` are those for dropout."""
        length = self.samples.length
        ids, labels = map(np.stack, zip(*(laid_out(runs, length) for runs in rows)))
        lengths = [[len(run) - 1 for run in runs] for runs in rows]
        arrays = {"input_ids": ids, "labels": labels} | ({} if keys is None else {"dropout_keys": keys})
        if is_packed:
            arrays["position_ids"] = np.stack([_positions(row, length) for row in lengths])
        elif self.positions is not None and not self.whole_rows:  # the model cannot count them itself
            arrays["position_ids"] = np.broadcast_to(np.arange(length), ids.shape)
        if self.has_experts:
            arrays["padding"] = np.arange(length) >= np.array(list(map(sum, lengths)))[:, None]
        if self.positions is not None:
            cut = ["labels"] if self.whole_rows else list(arrays)
            arrays |= {name: arrays[name].take(self.positions, 1) for name in cut}
        if self.whole_rows:  # a mean over no tokens at all would be NaN
            arrays["attention_mask"] = np.arange(length) < np.array([max(1, sum(row)) for row in lengths])[:, None]
        padding = arrays.pop("padding", None)
        extras: dict[str, Any] = {name: memory.from_numpy(array, self.device) for name, array in arrays.items()}
        if is_packed or self.has_experts:
            unrouted = padding if padding is not None and padding.any() else None
            extras["mask"] = AttentionMask(document_lengths=lengths if is_packed else None, unrouted=unrouted)
        inputs = extras["input_ids"] if self.whole_rows else extras.pop("input_ids")
        batch = MicroBatch(inputs, extras.pop("labels"), extras, place)
        object.__setattr__(batch, "host_labels", None if self.device == "cpu" else arrays["labels"])
        return batch

    def _batch(self, chosen: Array, step: int | None) -> Batch:
        samples, micro_batches = self.samples, []
        all_rows = self.ranks * self.places.size
        own = self.balance.order(samples, chosen, all_rows)[self.places] if self.balance else self.places
        for places in own:
            rows = [samples.runs(int(chosen[at])) if at < len(chosen) else [] for at in places]
            keys = dropout_keys(step, places, samples.length) if self.has_dropout and step is not None else None
            place = None if step is None else (step, int(places[0]))
            micro_batches.append(self.micro_batch(rows, samples.is_packed, keys, place))
        idle = int((own.min(1) >= self.size).sum())
        return Batch(micro_batches, *samples.total(chosen), idle, self.size / all_rows)


def _positions(lengths: Sequence[int], length: int) -> Array:
    """From 0 in each document. Padding stays at 0, since some models stretch their rotation by the largest."""
    return np.concatenate([*map(np.arange, lengths), np.zeros(length - sum(lengths), np.int64)])
