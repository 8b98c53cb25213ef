"""One rank's share of a transformers model."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from hyper_parallel.errors import UsageError
from hyper_parallel.models.config import LlamaConfig
from hyper_parallel.models.huggingface.outline import Layer, Outline, Weight
from hyper_parallel.models.llama_spec import LlamaSpec, MoESpec
from hyper_parallel.models.sizes import FeedForwardSizes
from hyper_parallel.platform import Shape
from hyper_parallel.platform.common.collectives import even_ranges
from hyper_parallel.trainer.config import AcceleratorConfig, Config
from hyper_parallel.trainer.memory.share import Share, Stage, Unit


class TransformersShare(Share):
    """The weights are the model's own. The rest is as for the nearest model of ours."""

    def __init__(self, config: Config, transport: str, pp_rank: int, outline: Outline) -> None:
        sizes = config.train.accelerator
        self._layers = Counter(outline.layers[index] for index in _own_layers(outline, sizes, pp_rank))
        self._outline = outline
        # Between the blocks, each tensor-parallel rank has the whole sequence.
        train = config.train.model_copy(update={"accelerator": sizes.model_copy(update={"sequence_parallel": False})})
        super().__init__(config.model_copy(update={"model": outline.settings, "train": train}), transport, pp_rank)

    @property
    def saved_by_a_layer(self) -> int:
        """The mean of this rank's layers."""
        return sum(self._saved(layer) * copies for layer, copies in self._layers.items()) // self.layers

    @property
    def largest_layer(self) -> int:
        return max((sum(unit.whole for unit in self._units(layer.weights)) for layer in self._layers), default=0)

    def weights_in(self, kind: FeedForwardSizes) -> int:
        return self.largest_layer

    def _sized_as(self) -> tuple[LlamaSpec, LlamaConfig]:
        return MoESpec() if self._outline.has_experts else LlamaSpec(), self.model

    def _layer_units(self) -> list[Unit]:
        return [unit for layer, copies in self._layers.items() for unit in self._units(layer.weights, copies)]

    def _root_units(self, stage: Stage) -> list[Unit]:
        outline = self._outline
        ends = outline.first * stage.is_first + outline.last * stage.is_last
        return self._units(outline.both if stage.is_first and stage.is_last else ends)

    def _units(self, weights: Iterable[Weight], copies: int = 1) -> list[Unit]:
        alike: dict[tuple[int, bool], list[Weight]] = {}
        for weight in weights:
            ranks = self.sharding_ranks // (self.sizes.ep if weight.is_expert else 1)
            alike.setdefault((ranks, weight.is_trained), []).append(weight)
        return [
            Unit(tuple(_cut(weight, self.sizes) for weight in own), ranks, copies, is_trained)
            for (ranks, is_trained), own in alike.items()
        ]

    def _saved(self, layer: Layer) -> int:
        values, size, sizes = layer.values, self.compute_bytes, self.sizes
        count = self.cut(values.split) + values.whole
        each = size * count + 4 * values.wide
        if values.attends and sizes.cp > 1:
            gathered = 2 * self.attention.kv_heads * (sizes.cp - 1) * (sizes.cp_mode == "gather")
            each += size * (self.attention.heads + gathered) * self.model.head_size
        elif values.attends and self._outline.keeps_scores:  # in float32, and once more if the products are not
            each += self.attention.heads * sum(self.lengths) * (4 + size * (size != 4))
        elif values.attends and 0 < self._outline.window < sum(self.lengths):  # a mask, in some of the layers
            each += round(self._outline.windowed * sum(self.lengths) * size)
        return self.tokens * each


def check_layout(outline: Outline, sizes: AcceleratorConfig) -> None:
    for axis, reason in outline.refusals.items():
        if getattr(sizes, axis) > 1:
            raise UsageError(reason)
    model = outline.settings
    # Ranks may have unequal shares, but one without any would leave its layers whole.
    for count, what, ranks in (
        (model.num_attention_heads, "heads", sizes.tp),
        (model.num_experts, "experts", sizes.ep * (sizes.tp if sizes.ep > 1 else 1)),
    ):
        if count < ranks:
            raise UsageError(f"The {count} {what} of this {outline.family} model are too few for {ranks} ranks.")


def unlike_ranks(outline: Outline, sizes: AcceleratorConfig) -> list[int]:
    """The first pipeline rank with each number of weights in its layers."""
    counts = [sum(math.prod(weight.shape) for weight in layer.weights) for layer in outline.layers]
    ranks = reversed(range(sizes.pp))
    return list({sum(counts[index] for index in _own_layers(outline, sizes, rank)): rank for rank in ranks}.values())


def _own_layers(outline: Outline, sizes: AcceleratorConfig, pp_rank: int) -> list[int]:
    runs = even_ranges(len(outline.layers), sizes.pp * sizes.stages_per_rank)
    return [index for stage in sizes.stages_on(pp_rank) for index in runs[stage]]


def _cut(weight: Weight, sizes: AcceleratorConfig) -> Shape:
    ranks = [sizes.tp if dim == weight.tp_dim else 1 for dim in range(len(weight.shape))]
    ranks[0] *= sizes.ep if weight.is_expert else 1
    return tuple(-(-length // count) for length, count in zip(weight.shape, ranks))
