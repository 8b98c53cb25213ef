"""The part of the model, the batch and the pipeline's schedule that falls to one rank."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.models.spec import get_model_spec
from hyper_parallel.pipeline.generators import GENERATORS
from hyper_parallel.pipeline.plan import most_in_flight
from hyper_parallel.pipeline.simulator import Timeline, simulate
from hyper_parallel.platform import Shape
from hyper_parallel.platform.common.collectives import even_ranges
from hyper_parallel.tensor_parallel.layers import head_share
from hyper_parallel.trainer.config import Config
from hyper_parallel.transport.arrays import DTYPES


@functools.lru_cache(maxsize=4096)
def bubble(schedule: str, ranks: int, microbatches: int, chunks: int) -> float:
    """Idle over busy time, for equal stages and three passes of equal cost."""
    if chunks == 1 and "zero_bubble" not in schedule:
        return (ranks - 1) / microbatches
    if microbatches % ranks == 0 and schedule == "interleaved":
        return (ranks - 1) / (chunks * microbatches)
    if microbatches >= ranks and chunks == 1:
        return (ranks - 1) / (3 * microbatches)
    fewer = _like(microbatches, ranks)
    rows = [GENERATORS[schedule](rank, ranks, fewer, chunks) for rank in range(ranks)]
    return Timeline(simulate(rows)).bubble * fewer / microbatches


@functools.lru_cache(maxsize=4096)
def in_flight(schedule: str, ranks: int, microbatches: int, chunks: int, rank: int) -> int:
    """The most forwards, each of one stage, whose activations a rank holds."""
    if schedule in ("gpipe", "looped_bfs"):
        return microbatches * chunks
    return most_in_flight(GENERATORS[schedule](rank, ranks, _like(microbatches, ranks), chunks))


def _like(microbatches: int, ranks: int) -> int:
    """Once the pipeline is full, further rounds add neither idle time nor activations."""
    return min(microbatches, 4 * ranks + microbatches % ranks)


class Unit(NamedTuple):
    """Parameters that `fully_shard` gathers together, after tensor and expert parallel have cut them."""

    shapes: tuple[Shape, ...]
    ranks: int  # that shard them
    copies: int = 1  # of this unit on the rank
    is_trained: bool = True

    @property
    def whole(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def shard(self) -> int:
        """With padding."""
        return sum(-(-shape[0] // self.ranks) * math.prod(shape[1:]) for shape in self.shapes)


class Stage(NamedTuple):
    layers: int
    is_first: bool
    is_last: bool


class Share:
    """For the rank that is first on every axis but `pp`: where sizes do not divide, its parts are the longest."""

    def __init__(self, config: Config, transport: str, pp_rank: int = 0) -> None:
        """`config` is one that `fit_to_ranks` has returned."""
        self.config, self.model, self.sizes, self.pp_rank = config, config.model, config.train.accelerator, pp_rank
        model, sizes, train = self.model, self.sizes, config.train
        precision = train.mixed_precision
        self.compute_bytes = DTYPES[precision.param_dtype].itemsize if precision.enabled else 4
        self.reduce_bytes = DTYPES[precision.reduce_dtype].itemsize if precision.enabled else 4
        self.transport, self.on_host = transport, transport in ("shm", "gloo")
        # Ranks on one host read each other's float32 shards in place. A pipeline still takes a copy.
        self.shares_pages = transport == "shm" and self.compute_bytes == 4 and sizes.pp == 1
        self.recompute, layers = train.gradient_checkpointing.mode, train.gradient_checkpointing.layers
        # In each stage, at most.
        self.recomputed = 0 if self.recompute == "off" else model.num_hidden_layers if layers is None else layers

        self.rows = train.micro_batch_size or 1
        self.microbatches = train.global_batch_size // (sizes.dp_shard * sizes.dp_replicate * self.rows)
        self.lengths = _lengths(config.data.max_seq_len, sizes.cp)  # on each context-parallel rank
        self.tokens = self.rows * self.lengths[0]
        self.cuts_sequence = sizes.tp > 1 and sizes.sequence_parallel
        # The tokens of the hidden states between blocks.
        self.own_tokens = self.rows * self.cut(self.lengths[0]) if self.cuts_sequence else self.tokens

        heads = head_share(model.num_attention_heads, model.kv_heads, sizes.tp, 0)
        self.heads, self.kv_heads = model.num_attention_heads // sizes.tp, len(heads.used)
        self.kv_held, self.kv_replicas = len(heads.held), len(heads.replicas)
        if self.kv_replicas == 1:
            self.kv_heads = self.kv_held
        count = sizes.pp * sizes.stages_per_rank
        self.stages = [
            Stage(len(even_ranges(model.num_hidden_layers, count)[index]), index == 0, index == count - 1)
            for index in sizes.stages_on(pp_rank)
        ]
        self.layers = sum(stage.layers for stage in self.stages)
        self.sharding_ranks = sizes.dp_shard * sizes.cp
        self.layer_units = self._layer_units()
        self.root_units = [unit for stage in self.stages for unit in self._root_units(stage) if unit.shapes]
        self.units = self.layer_units + self.root_units

    @property
    def recomputed_share(self) -> float:
        """Of this rank's layers."""
        return sum(min(stage.layers, self.recomputed) for stage in self.stages) / self.layers

    @property
    def has_experts(self) -> bool:
        return "ep" in get_model_spec(self.model.name).axes

    @property
    def joint_sums(self) -> int:
        """The numbers in each of the two sums that a balance loss over all layers needs."""
        return self.rows * self.model.num_experts * (self.has_experts and self.model.has_joint_router_loss)

    @property
    def largest_layer(self) -> int:
        return sum(unit.whole for unit in self.layer_units)

    @property
    def saved_by_a_layer(self) -> int | None:
        """In bytes, unless it follows from the settings."""
        return None

    def cut(self, length: int) -> int:
        """The first tensor-parallel rank's run of a dim."""
        return -(-length // self.sizes.tp)

    @property
    def embedding(self) -> Unit:
        return Unit(((self.cut(self.model.vocab_size), self.model.hidden_size),), self.sharding_ranks)

    def _layer_units(self) -> list[Unit]:
        model, width = self.model, self.model.hidden_size
        queries, keys = self.heads * model.head_size, self.kv_held * model.head_size
        shapes: list[Shape] = [(queries, width), (keys, width), (keys, width), (width, queries), (width,), (width,)]
        shapes += [(queries,), (keys,), (keys,)] * model.qkv_bias + [(width,)] * model.o_bias
        shapes += [(model.head_size,)] * 2 * model.qk_norm
        experts: list[Shape] = []
        if self.has_experts:
            experts = [(model.num_experts // self.sizes.ep * width, self.cut(model.intermediate_size))] * 3
            shapes.append((model.num_experts, width))
        if inner := self.cut(model.shared_expert_intermediate_size if experts else model.intermediate_size):
            shapes += [(inner, width), (inner, width), (width, inner)] + [(inner,), (inner,), (width,)] * model.mlp_bias
        if self.sizes.ep == 1:
            return [Unit((*shapes, *experts), self.sharding_ranks, self.layers)]
        return [
            Unit(tuple(shapes), self.sharding_ranks, self.layers),
            Unit(tuple(experts), self.sharding_ranks // self.sizes.ep, self.layers),
        ]

    def _root_units(self, stage: Stage) -> list[Unit]:
        tables = stage.is_first + stage.is_last
        tables = min(1, tables) if self.model.tie_word_embeddings else tables
        norm = ((self.model.hidden_size,),) * stage.is_last
        return [Unit(self.embedding.shapes * tables + norm, self.sharding_ranks)]


@functools.lru_cache(maxsize=64)
def _lengths(length: int, ranks: int) -> list[int]:
    return list(map(len, Arrangement.of(length, ranks, balanced=True).slots))
