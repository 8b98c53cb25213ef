"""What one layout needs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hyper_parallel.planner.memory import Memory, memory_of
from hyper_parallel.planner.share import Share, bubble
from hyper_parallel.planner.traffic import bytes_sent, replays
from hyper_parallel.trainer.config import AXES, Config


@dataclass(frozen=True)
class Cluster:
    """The speeds only decide which layouts come first."""

    transport: str = "nccl"
    ranks_per_host: int = 8
    tflops: float = 400  # that a rank reaches in matrix products
    host_bandwidth: float = 300  # GB/s from a rank to others on its host
    network_bandwidth: float = 40  # GB/s from a rank to other hosts


@dataclass(frozen=True)
class Estimate:
    config: Config
    memory: Memory  # of the rank that needs most
    bytes_sent: dict[str, int]  # by rank 0, in a step
    microbatches: int
    bubble: float
    seconds: float  # a step, roughly


def estimate(config: Config, cluster: Cluster) -> Estimate:
    """`config` is one that `fit_to_ranks` has returned."""
    sizes = config.train.accelerator
    # The first pipeline rank has the most layers and activations, and the last one the head.
    shares = [Share(config, cluster.transport, rank) for rank in sorted({0, sizes.pp - 1})]
    first, sent = shares[0], bytes_sent(shares[0])
    idle = bubble(sizes.pp_schedule, sizes.pp, first.microbatches, sizes.stages_per_rank) if sizes.pp > 1 else 0.0
    computing = max(map(_operations, shares)) / (1e12 * cluster.tflops)
    waits = {axis: count / (1e9 * _bandwidth(config, cluster, axis)) for axis, count in sent.items()}
    # A pipeline gathers before its first forward and reduces after its last backward, so nothing hides that.
    sharding = waits.pop("dp_shard") + waits.pop("dp_replicate")
    busy = (computing + sum(waits.values())) * (1 + idle)
    seconds = busy + sharding if sizes.pp > 1 else max(busy, sharding) + min(busy, sharding) / 10
    memory = max(map(memory_of, shares), key=lambda each: each.peak)
    return Estimate(config, memory, sent, first.microbatches, idle, seconds)


def _operations(share: Share) -> float:
    model, width = share.model, share.model.hidden_size
    weights = sum(unit.whole for unit in share.layer_units)
    if share.has_experts:  # a token meets only some of the experts
        unmet = model.num_experts // share.sizes.ep - model.num_experts_per_tok
        weights -= unmet * 3 * width * share.cut(model.intermediate_size)
    reach = min(sum(share.lengths) / 2, model.sliding_window or math.inf)
    attention, total = 4 * share.heads * model.head_size * reach, 0.0
    for stage in share.stages:
        again = replays(share, stage) * (attention + 2 * weights * (share.recompute == "full"))
        total += stage.layers * (3 * (2 * weights + attention) + again) + stage.is_last * 6 * share.embedding.whole
    return total * share.tokens * share.microbatches


def _bandwidth(config: Config, cluster: Cluster, axis: str) -> float:
    sizes = config.train.accelerator
    spanned = (*AXES[3:], "ep") if axis == "ep" else AXES[AXES.index(axis) :]
    is_local = cluster.ranks_per_host % math.prod(getattr(sizes, name) for name in spanned) == 0
    return cluster.host_bandwidth if is_local else cluster.network_bandwidth
