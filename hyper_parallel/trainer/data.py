"""Deals samples to steps and ranks. A sample's place depends on the seed and its global position only."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.nn import dropout_keys
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.corpus import Samples
from hyper_parallel.trainer.shuffle import sample_at
from hyper_parallel.transport.arrays import Array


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


class Batches:
    """It has no position of its own: any step's batch can be had at any time."""

    def __init__(self, samples: Samples, config: Config, data_rank: int, data_ranks: int, cp_rank: int = 0) -> None:
        self._samples, self._config = samples, config
        share = config.train.global_batch_size // data_ranks
        places = np.arange(data_rank * share, (data_rank + 1) * share)
        self._places = places.reshape(-1, config.train.micro_batch_size or share)
        self._tokens = Arrangement.of(config.data.max_seq_len, config.train.accelerator.cp, True).positions(cp_rank)

    def at(self, step: int, position: int | None = None) -> Batch:
        """Steps count from 1. `position` is the number of samples before it, if earlier batches had another size."""
        train = self._config.train
        start = (step - 1) * train.global_batch_size if position is None else position
        positions = range(start, start + train.global_batch_size)
        return self._batch([sample_at(position, len(self._samples), train.seed) for position in positions], step)

    def once(self) -> Iterator[Batch]:
        """Each sample once, without dropout. Padding fills the last batch, so that all ranks run alike."""
        size = self._config.train.global_batch_size
        return (self._batch(range(start, start + size), None) for start in range(0, len(self._samples), size))

    def _batch(self, chosen: Sequence[int], step: int | None) -> Batch:
        micro_batches = [self._micro_batch(step, places, [chosen[i] for i in places]) for places in self._places]
        return Batch(micro_batches, sum(map(self._samples.labelled, chosen)))

    def _micro_batch(self, step: int | None, places: Array, chosen: list[int]) -> MicroBatch:
        ids, labels = map(np.stack, zip(*(self._samples[index] for index in chosen)))
        arrays = {"input_ids": ids, "labels": labels}
        if self._config.model.hidden_dropout and step is not None:
            arrays["dropout_keys"] = dropout_keys(step, places, ids.shape[1])
        if self._config.train.accelerator.tp * self._config.train.accelerator.cp > 1:
            # A rank's input is only a piece of the sequence, so the model cannot count positions itself.
            arrays["position_ids"] = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
            arrays = {name: array.take(self._tokens, 1) for name, array in arrays.items()}
        memory, device = get_platform().memory, self._config.train.device
        tensors = {name: memory.from_numpy(array, device) for name, array in arrays.items()}
        return MicroBatch(tensors.pop("input_ids"), tensors.pop("labels"), tensors)
