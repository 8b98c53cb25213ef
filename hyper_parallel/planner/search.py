"""Finds the fastest layouts that fit a memory limit."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator

from hyper_parallel.errors import UsageError
from hyper_parallel.models.spec import get_model_spec
from hyper_parallel.planner.estimate import Cluster, Estimate, estimate
from hyper_parallel.trainer.checks import fit_to_ranks
from hyper_parallel.trainer.config import Config
from hyper_parallel.transport.wire import Json

MOST_CP, MOST_PP = 64, 128
_MOST_REPLICA_COUNTS = 8


def best_layouts(config: Config, world_size: int, cluster: Cluster, limit: int) -> tuple[list[Estimate], int | None]:
    """Those that fit, the fastest first and one for each mesh, and the least memory that any layout needs."""
    best: list[Estimate] = []
    least = None
    for sizes in _meshes(config, world_size, cluster):
        found = list(_variants(config, sizes, world_size, cluster, limit))
        least = min(filter(None, (least, *(each.memory.peak for each in found))), default=None)
        if fitting := [each for each in found if each.memory.peak <= limit]:
            best.append(min(fitting, key=lambda each: each.seconds))
    return sorted(best, key=lambda each: (each.seconds, each.memory.peak)), least


def _meshes(config: Config, world_size: int, cluster: Cluster) -> Iterator[dict[str, int]]:
    model, train = config.model, config.train
    rows = train.global_batch_size // math.gcd(train.global_batch_size, train.micro_batch_size or 1)
    for tp in _divisors(math.gcd(world_size, model.num_attention_heads), 2 * cluster.ranks_per_host):
        for cp in _divisors(world_size // tp, MOST_CP):
            for pp in _divisors(world_size // (tp * cp), min(MOST_PP, model.num_hidden_layers)):
                if rows % (data := world_size // (tp * cp * pp)):
                    continue
                counts = _divisors(data, data)
                for replicas in {*counts[:: -(-len(counts) // _MOST_REPLICA_COUNTS)], data}:
                    experts = math.gcd(
                        data // replicas, model.num_experts if "ep" in get_model_spec(model.name).axes else 1
                    )
                    for ep in _divisors(experts, experts):
                        yield {"dp_replicate": replicas, "dp_shard": -1, "tp": tp, "cp": cp, "pp": pp, "ep": ep}


def _variants(
    config: Config, sizes: dict[str, int], world_size: int, cluster: Cluster, limit: int
) -> Iterator[Estimate]:
    """For each schedule, more and more recompute until it fits."""
    for schedule in ("1f1b", "zero_bubble", "interleaved") if sizes["pp"] > 1 else ("1f1b",):
        layout: Json = {**sizes, "pp_schedule": schedule, "pp_stages_per_rank": None}
        with contextlib.suppress(UsageError):
            fitted = fit_to_ranks(config.with_values({"train.accelerator": layout}), world_size)
            for each in map(_recomputing, itertools.repeat(fitted), ("off", "selective", "full")):
                yield (found := estimate(each, cluster))
                if found.memory.peak <= limit:
                    break


def _recomputing(config: Config, mode: str) -> Config:
    section = config.train.gradient_checkpointing
    changed = section.model_copy(
        update={"activation_checkpoint": mode, "swap_inputs": section.swap_inputs and mode != "off"}
    )
    return config.model_copy(update={"train": config.train.model_copy(update={"gradient_checkpointing": changed})})


def _divisors(number: int, most: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({n for low in small for n in (low, number // low) if n <= most})
