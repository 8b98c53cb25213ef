"""The part of the model, the batch and the pipeline's schedule that falls to one rank."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, cast

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.models.config import LlamaConfig, ModelConfig
from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.models.sizes import FeedForwardSizes, first_run
from hyper_parallel.models.spec import get_model_spec
from hyper_parallel.pipeline.generators import GENERATORS
from hyper_parallel.pipeline.plan import most_in_flight
from hyper_parallel.pipeline.simulator import Timeline, simulate
from hyper_parallel.platform import Shape
from hyper_parallel.platform.common.collectives import even_ranges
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
    numbers: range  # of its layers
    is_first: bool
    is_last: bool

    @property
    def layers(self) -> int:
        return len(self.numbers)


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
        self.frozen_bytes = DTYPES[model.lora.base_dtype].itemsize
        self.shares_pages = transport == "shm" and self.compute_bytes == self.frozen_bytes == 4 and sizes.pp == 1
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

        spec, shape = self._sized_as()
        self.attention = spec.attention_sizes(shape, sizes.tp)
        self.feed_forwards = spec.feed_forward_sizes(shape, sizes.tp)  # of all the model's layers
        self.expert_layers = [number for number, each in enumerate(self.feed_forwards) if each.experts]
        runs = even_ranges(model.num_hidden_layers, sizes.pp * sizes.stages_per_rank)
        self.stages = [Stage(runs[index], index == 0, index == len(runs) - 1) for index in sizes.stages_on(pp_rank)]
        self.layers = sum(stage.layers for stage in self.stages)
        self.kinds = Counter(self.feed_forwards[number] for stage in self.stages for number in stage.numbers)
        self.sharding_ranks = sizes.dp_shard * sizes.cp
        self.layer_units = self._layer_units()
        self.root_units = [unit for stage in self.stages for unit in self._root_units(stage) if unit.shapes]
        self.units = self.layer_units + self.root_units

    @property
    def recomputed_share(self) -> float:
        """Of this rank's layers."""
        return sum(min(stage.layers, self.recomputed) for stage in self.stages) / self.layers

    @property
    def mixtures(self) -> int:
        """How many of this rank's layers have experts."""
        return sum(count for kind, count in self.kinds.items() if kind.experts)

    @property
    def joint_sums(self) -> int:
        """The numbers in each of the two sums that a balance loss over all layers needs."""
        return self.rows * self.model.num_experts * (bool(self.expert_layers) and self.model.has_joint_router_loss)

    @property
    def largest_layer(self) -> int:
        return max(map(self.weights_in, self.kinds))

    def weights_in(self, kind: FeedForwardSizes) -> int:
        """Of a layer that has this feed-forward block."""
        return sum(unit.whole for unit in self._units_of(kind))

    def over_layers(self, stage: Stage, amount: Callable[[FeedForwardSizes, bool], float]) -> float:
        """The sum of what a layer needs, by its feed-forward block and by whether it is recomputed."""
        own = self.feed_forwards[stage.numbers.start : stage.numbers.stop]
        runs = (own[: self.recomputed], True), (own[self.recomputed :], False)
        return sum(amount(kind, again) * run.count(kind) for run, again in runs for kind in self.kinds if kind in run)

    @property
    def saved_by_a_layer(self) -> int | None:
        """In bytes, unless it follows from the settings."""
        return None

    def cut(self, length: int) -> int:
        """The first tensor-parallel rank's run of a dim."""
        return first_run(length, self.sizes.tp)

    @property
    def embedding(self) -> Unit:
        return Unit(((self.cut(self.model.vocab_size), self.model.hidden_size),), self.sharding_ranks)

    def _sized_as(self) -> tuple[LlamaSpec, LlamaConfig]:
        spec = cast(LlamaSpec, get_model_spec(self.model.name))
        return spec, _shape(spec, self.model.model_dump_json(exclude_unset=True))

    def _layer_units(self) -> list[Unit]:
        """Those of the last layer come last."""
        kinds = sorted(self.kinds, key=self.feed_forwards[self.stages[-1].numbers[-1]].__eq__)
        return [unit for kind in kinds for unit in self._units_of(kind, self.kinds[kind])]

    def _units_of(self, kind: FeedForwardSizes, copies: int = 1) -> list[Unit]:
        width, ep = self.model.hidden_size, self.sizes.ep
        shapes = (*self.attention.weights, (width,), (width,), *kind.weights(width))
        experts = tuple(kind.expert_weights(width, ep))
        if ep == 1 or not experts:
            units = [Unit(shapes + experts, self.sharding_ranks, copies)]
        else:
            units = [Unit(shapes, self.sharding_ranks, copies), Unit(experts, self.sharding_ranks // ep, copies)]
        return [*self._adapters(shapes, kind, copies), *map(self._frozen_under_lora, units)]

    def _adapters(self, shapes: tuple[Shape, ...], kind: FeedForwardSizes, copies: int) -> list[Unit]:
        """They are small, so every matrix counts as adapted, and the experts do wherever targets are named."""
        lora, ranks, ep = self.model.lora, self.sharding_ranks, self.sizes.ep
        if not lora.r:
            return []
        factors = [each for shape in shapes if len(shape) == 2 for each in ((lora.r, shape[1]), (shape[0], lora.r))]
        units = [Unit(tuple(factors), ranks, copies)]
        if kind.experts and (lora.target_modules or lora.adapter_path):
            widths = [self.model.hidden_size] * 2 + [kind.expert_size] * 3
            units.append(Unit(tuple((kind.experts // ep * lora.r, width) for width in widths), ranks // ep, copies))
        return units

    def _frozen_under_lora(self, unit: Unit) -> Unit:
        return unit._replace(is_trained=not self.model.lora.r)

    def _root_units(self, stage: Stage) -> list[Unit]:
        tables = stage.is_first + stage.is_last
        tables = min(1, tables) if self.model.tie_word_embeddings else tables
        norm = ((self.model.hidden_size,),) * stage.is_last
        return [self._frozen_under_lora(Unit(self.embedding.shapes * tables + norm, self.sharding_ranks))]


@functools.lru_cache(maxsize=8)  # a search asks for it in each layout
def _shape(spec: LlamaSpec, settings: str) -> LlamaConfig:
    return spec.shape(ModelConfig.model_validate_json(settings))


@functools.lru_cache(maxsize=64)
def _lengths(length: int, ranks: int) -> list[int]:
    return list(map(len, Arrangement.of(length, ranks, balanced=True).slots))
