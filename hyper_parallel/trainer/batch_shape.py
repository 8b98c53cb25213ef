"""Cuts any global batch among any number of data-parallel ranks.

All ranks run as many micro-batches of one size, since they meet in each. Rows of padding fill what the samples leave.
"""

from __future__ import annotations

import math

from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.models.spec import ModelSpec
from hyper_parallel.trainer.config import Config, TrainConfig


def micro_batch_size(train: TrainConfig, data_ranks: int, spec: ModelSpec) -> int:
    """At most the one that is given.

    An auxiliary loss is a mean over a micro-batch, and only our own models are known to leave padding out of it. For
    any other the size divides the batch: a micro-batch then holds samples alone, or padding alone and counts nothing.
    """
    batch, given, pp = train.global_batch_size, train.micro_batch_size, train.accelerator.pp
    share, may_mix = -(-batch // data_ranks), isinstance(spec, LlamaSpec) and spec._is_built_in
    if given:  # for another model it must not depend on the ranks, as its auxiliary loss may depend on the size
        return -(-share // -(-share // given)) if may_mix else _largest_divisor(batch, given)
    most = share if pp == 1 else max(1, share // (2 * pp))  # a pipeline's stages overlap only across micro-batches
    return _largest_divisor(share if may_mix else math.gcd(share, batch), most)


def micro_batch_count(train: TrainConfig, data_ranks: int) -> int:
    """On each rank."""
    return -(-train.global_batch_size // (data_ranks * train.micro_batch_size)) if train.micro_batch_size else 1


def with_padding(config: Config) -> Config:
    """For a config that `fit_to_ranks` has returned: one whose batch is all the rows that the ranks compute."""
    train, sizes = config.train, config.train.accelerator
    ranks = sizes.dp_shard * sizes.dp_replicate
    rows = ranks * micro_batch_count(train, ranks) * (train.micro_batch_size or 1)
    return config.model_copy(update={"train": train.model_copy(update={"global_batch_size": rows})})


def padding_warning(train: TrainConfig) -> str:
    """If over a fifth of the rows are padding. `train` is of a config that `fit_to_ranks` has returned."""
    batch, size = train.global_batch_size, train.micro_batch_size or 1
    ranks = train.accelerator.dp_shard * train.accelerator.dp_replicate

    def padding(size: int) -> int:
        return -batch % (ranks * size)

    if 4 * padding(size) <= batch:
        return ""
    rows = batch + padding(size)
    smaller = next((n for n in range(size - 1, 0, -1) if batch % n == 0 and 4 * padding(n) <= batch), None)
    fix = f"micro_batch_size to {smaller}" if smaller else f"global_batch_size to {rows}"
    return f"Warning: {rows - batch} of a step's {rows} rows are padding, which only takes time. Set train.{fix}."


def _largest_divisor(number: int, most: int) -> int:
    small = (n for n in range(1, math.isqrt(number) + 1) if number % n == 0)
    return max(n for low in small for n in (low, number // low) if n <= most)
