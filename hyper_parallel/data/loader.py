"""Deals samples to steps and ranks. A sample's place depends on the seed and its global position only."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from hyper_parallel.data.corpus import Samples
from hyper_parallel.nn import dropout_keys
from hyper_parallel.platform import Tensor, memory
from hyper_parallel.transport.arrays import Array

_ROUNDS = 6


@dataclass(frozen=True)
class MicroBatch:
    """Every tensor is [batch, seq]."""

    input_ids: Tensor
    labels: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)  # the model's keyword arguments


@dataclass(frozen=True)
class Batch:
    micro_batches: list[MicroBatch]  # this rank's
    tokens: int  # labels that count, on all ranks together


@dataclass(frozen=True)
class Batches:
    """It has no position of its own: any step's batch can be had at any time."""

    samples: Samples
    size: int  # samples in a step, over all ranks
    seed: int
    places: Array  # [micro-batch, row]: this rank's places in a batch
    positions: Array | None  # of the tokens that this rank is given, if ranks cut the sequence
    has_dropout: bool
    device: str

    def at(self, step: int, position: int | None = None) -> Batch:
        """Steps count from 1. `position` is the number of samples before it, if earlier batches had another size."""
        start = (step - 1) * self.size if position is None else position
        return self._batch([sample_at(start + i, len(self.samples), self.seed) for i in range(self.size)], step)

    def once(self) -> Iterator[Batch]:
        """Each sample once, without dropout. Padding fills the last batch, so that all ranks run alike."""
        return (self._batch(range(start, start + self.size), None) for start in range(0, len(self.samples), self.size))

    def _batch(self, chosen: Sequence[int], step: int | None) -> Batch:
        micro_batches = [self._micro_batch(step, places, [chosen[i] for i in places]) for places in self.places]
        return Batch(micro_batches, sum(map(self.samples.labelled, chosen)))

    def _micro_batch(self, step: int | None, places: Array, chosen: list[int]) -> MicroBatch:
        ids, labels = map(np.stack, zip(*(self.samples[index] for index in chosen)))
        arrays = {"input_ids": ids, "labels": labels}
        if self.has_dropout and step is not None:
            arrays["dropout_keys"] = dropout_keys(step, places, ids.shape[1])
        if self.positions is not None:  # the model cannot count them itself
            arrays["position_ids"] = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
            arrays = {name: array.take(self.positions, 1) for name, array in arrays.items()}
        tensors = {name: memory.from_numpy(array, self.device) for name, array in arrays.items()}
        return MicroBatch(tensors.pop("input_ids"), tensors.pop("labels"), tensors)


def sample_at(position: int, count: int, seed: int) -> int:
    """Each pass over the samples is a new shuffle: a Feistel network, applied until it lands among them."""
    epoch, index = divmod(position, count)
    bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for number in range(_ROUNDS):
            digest = hashlib.blake2s(b"%d %d %d %d" % (seed, epoch, number, right), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(digest, "little")) & mask
        if (index := left << bits | right) < count:
            return index
