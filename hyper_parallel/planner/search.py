"""What one layout needs, and the search for the fastest layouts that fit a memory limit."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from hyper_parallel.errors import UsageError
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.models.huggingface.outline import Outline
from hyper_parallel.models.sizes import FeedForwardSizes
from hyper_parallel.models.spec import get_model_spec
from hyper_parallel.models.transformers_spec import TransformersSpec
from hyper_parallel.planner.muon import muon_operations
from hyper_parallel.planner.traffic import bytes_sent, replays
from hyper_parallel.platform.common.collectives import even_ranges
from hyper_parallel.trainer.batch_shape import with_padding
from hyper_parallel.trainer.checks import fit_to_ranks
from hyper_parallel.trainer.config import AXES, Config
from hyper_parallel.trainer.memory.budget import share_of
from hyper_parallel.trainer.memory.estimate import Memory, memory_of
from hyper_parallel.trainer.memory.share import Share, Stage, bubble
from hyper_parallel.trainer.memory.transformers_share import check_layout, unlike_ranks
from hyper_parallel.transport.wire import Json

MOST_CP, MOST_PP = 64, 128
_MOST_REPLICA_COUNTS = 8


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
    recomputed: int  # layers of the first stage


class _AnyLayout(TransformersSpec):
    """The outline knows which layouts the model takes."""

    axes = "tp", "cp", "pp", "ep"

    def check_layout(self, settings: ModelConfig, tp: int, head_ranks: int, ep: int) -> None:
        pass


def fitted(config: Config, world_size: int, outline: Outline | None = None) -> Config:
    if outline:
        check_layout(outline, config.train.accelerator)
    return fit_to_ranks(config, world_size, _AnyLayout() if outline else None)


def estimate(config: Config, cluster: Cluster, outline: Outline | None = None) -> Estimate:
    """`config` is one that `fitted` has returned. A transformers model needs its `outline`."""
    sizes = config.train.accelerator
    # The first pipeline rank has the most layers and activations, and the last one the head.
    first = share_of(padded := with_padding(config), cluster.transport, 0, outline)
    unlike = {sizes.pp - 1, *(unlike_ranks(outline, sizes) if outline else _unlike_ranks(first))} - {0}
    shares = [first, *(share_of(padded, cluster.transport, rank, outline) for rank in sorted(unlike))]
    sent, busiest = bytes_sent(first), max(shares, key=lambda share: share.mixtures)
    most = sent if busiest is first else bytes_sent(busiest)
    idle = bubble(sizes.pp_schedule, sizes.pp, first.microbatches, sizes.stages_per_rank) if sizes.pp > 1 else 0.0
    computing = max(map(_operations, shares)) / (1e12 * cluster.tflops)
    waits = {axis: count / (1e9 * _bandwidth(config, cluster, axis)) for axis, count in most.items()}
    # A pipeline gathers before its first forward and reduces after its last backward, so nothing hides that.
    sharding = waits.pop("dp_shard") + waits.pop("dp_replicate")
    busy = (computing + sum(waits.values())) * (1 + idle)
    seconds = busy + sharding if sizes.pp > 1 else max(busy, sharding) + min(busy, sharding) / 10
    seconds += muon_operations(busiest) / (1e12 * cluster.tflops)
    memory = max(map(memory_of, shares), key=lambda each: each.peak)
    return Estimate(
        config, memory, sent, first.microbatches, idle, seconds, min(first.recomputed, first.stages[0].layers)
    )


def _unlike_ranks(first: Share) -> list[int]:
    """The first pipeline rank with each number of layers that have experts."""
    sizes, routed = first.sizes, set(first.expert_layers)
    if len(routed) in (0, len(first.feed_forwards)):
        return []
    runs = even_ranges(len(first.feed_forwards), sizes.pp * sizes.stages_per_rank)
    counts = [sum(n in routed for stage in sizes.stages_on(rank) for n in runs[stage]) for rank in range(sizes.pp)]
    return list(map(counts.index, set(counts)))


def _operations(share: Share) -> float:
    heads, reach = share.attention, min(sum(share.lengths) / 2, share.model.sliding_window or math.inf)
    attention = 2 * heads.heads * (heads.key_size + heads.value_size) * reach

    def layer(stage: Stage, kind: FeedForwardSizes, is_recomputed: bool) -> float:
        unmet = kind.experts // share.sizes.ep - kind.top_k  # a token meets only some of the experts
        weights = share.weights_in(kind) - unmet * 3 * share.model.hidden_size * kind.expert_size
        again = is_recomputed * replays(share, stage) * (attention + 2 * weights * (share.recompute == "full"))
        return 3 * (2 * weights + attention) + again

    head = 6 * share.embedding.whole
    total = sum(share.over_layers(stage, partial(layer, stage)) + stage.is_last * head for stage in share.stages)
    return total * share.tokens * share.microbatches


def _bandwidth(config: Config, cluster: Cluster, axis: str) -> float:
    sizes = config.train.accelerator
    spanned = (*AXES[3:], "ep") if axis == "ep" else AXES[AXES.index(axis) :]
    is_local = cluster.ranks_per_host % math.prod(getattr(sizes, name) for name in spanned) == 0
    return cluster.host_bandwidth if is_local else cluster.network_bandwidth


def best_layouts(
    config: Config, world_size: int, cluster: Cluster, limit: int, outline: Outline | None = None
) -> tuple[list[Estimate], int | None]:
    """Those that fit, the fastest first and one for each mesh, and the least memory that any layout needs."""
    best: list[Estimate] = []
    least = None
    for sizes in _meshes(config, world_size, cluster, outline):
        found = list(_variants(config, sizes, world_size, cluster, limit, outline))
        least = min(filter(None, (least, *(each.memory.peak for each in found))), default=None)
        if fitting := [each for each in found if each.memory.peak <= limit]:
            best.append(min(fitting, key=lambda each: each.seconds))
    return sorted(best, key=lambda each: (each.seconds, each.memory.peak)), least


def _meshes(config: Config, world_size: int, cluster: Cluster, outline: Outline | None) -> Iterator[dict[str, int]]:
    model = outline.settings if outline else config.model
    has_experts = outline.has_experts if outline else "ep" in get_model_spec(model.name).axes
    for tp in _divisors(math.gcd(world_size, model.num_attention_heads), 2 * cluster.ranks_per_host):
        for cp in _divisors(world_size // tp, MOST_CP):
            for pp in _divisors(world_size // (tp * cp), min(MOST_PP, model.num_hidden_layers)):
                data = world_size // (tp * cp * pp)
                counts = _divisors(data, data)
                for replicas in {*counts[:: -(-len(counts) // _MOST_REPLICA_COUNTS)], data}:
                    experts = math.gcd(data // replicas, model.num_experts if has_experts else 1)
                    for ep in _divisors(experts, experts):
                        yield {"dp_replicate": replicas, "dp_shard": -1, "tp": tp, "cp": cp, "pp": pp, "ep": ep}


def _variants(
    config: Config, sizes: dict[str, int], world_size: int, cluster: Cluster, limit: int, outline: Outline | None
) -> Iterator[Estimate]:
    """For each schedule, more and more recompute until it fits."""
    for schedule in ("1f1b", "zero_bubble", "interleaved") if sizes["pp"] > 1 else ("1f1b",):
        layout: Json = {**sizes, "pp_schedule": schedule, "pp_stages_per_rank": None}
        with contextlib.suppress(UsageError):
            laid_out = fitted(config.with_values({"train.accelerator": layout}), world_size, outline)
            for each in map(_recomputing, itertools.repeat(laid_out), ("off", "selective", "full")):
                yield (found := estimate(each, cluster, outline))
                if found.memory.peak <= limit:
                    break


def _recomputing(config: Config, mode: str) -> Config:
    section = config.train.gradient_checkpointing
    changed = section.model_copy(
        update={"activation_checkpoint": mode, "swap_inputs": section.swap_inputs and mode != "off"}
        | {"layers": None, "memory_budget": None}
    )
    return config.model_copy(update={"train": config.train.model_copy(update={"gradient_checkpointing": changed})})


def _divisors(number: int, most: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({n for low in small for n in (low, number // low) if n <= most})
