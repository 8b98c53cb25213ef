"""What one rank can tell about which of its stages' weights have a copy in another stage.

No rank sees the other stages. So each weight gets clues, under keys that its copies would get too.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from hyper_parallel import nn
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.pipeline.stage import PipelineStage
from hyper_parallel.platform import Module, Shape, Tensor, memory, modules, ops
from hyper_parallel.platform.common.walk import join_names, named_modules

_SAMPLED = 64
_Kind = Literal["model", "words", "values"]
_Found = tuple[_Kind, str, bool, str]  # the first fields of a clue


class Clue(NamedTuple):
    """`kind` says what the weights with one `key` have in common:

    model: their place in a model that the stages were cut from.
    words: a shape, and a model that says that its embedding is its head.
    values: their values.
    """

    kind: _Kind
    key: str
    is_strong: bool
    detail: str
    stage: int
    name: str
    identity: int


@dataclass
class _Weight:
    tensor: Tensor
    names: list[str] = field(default_factory=list)
    owners: list[Module] = field(default_factory=list)

    @cached_property
    def shape(self) -> Shape:
        layout = layout_of(self.tensor)
        return memory.shape_of(self.tensor) if layout is None else layout.shape

    @cached_property
    def in_embedding(self) -> set[bool]:
        """For each layer that holds it, whether that is an embedding."""
        return set(map(_is_embedding, self.owners))

    @cached_property
    def sample(self) -> str:
        """A digest of some of this rank's values. It is empty if there are none, or they are all the same."""
        count = math.prod(memory.shape_of(self.tensor))
        if memory.device_of(self.tensor) == "meta" or count < 2:
            return ""
        flat, length = memory.alias(memory.contiguous(self.tensor), (count,)), min(count, _SAMPLED)
        values = memory.to_numpy(memory.copy(ops.narrow(flat, 0, (count - length) // 2, length)))
        return "" if (values == values[0]).all() else _digest((self.shape, count, values.tobytes()))


def find_clues(stages: Sequence[PipelineStage]) -> list[Clue]:
    """Of the weights that have no label, frozen ones too. A stage with `tied_weights={}` has none."""
    searched = [stage for stage in stages if stage.tied_weights or not stage.names_its_ties]
    held = {stage.stage_index: _weights(stage.submod) for stage in searched}
    taken = {identity for weights in held.values() for identity in weights}
    models = list(_live_models(stages, taken)) if searched else []
    labelled = {id(parameter) for stage in stages for parameter in stage.tied_parameters().values()}
    clues = []
    for stage in searched:
        words = _word_embeddings(stage.submod, held[stage.stage_index])
        for identity, weight in held[stage.stage_index].items():
            if identity not in labelled:
                found = [*_own_clues(stage, weight, identity in words), *_model_clues(stage, weight, models)]
                clues += [Clue(*each, stage.stage_index, weight.names[0], identity) for each in found]
    return clues


def _own_clues(stage: PipelineStage, weight: _Weight, is_declared: bool) -> Iterator[_Found]:
    if is_declared := is_declared or len(weight.in_embedding) == 2:
        yield "words", str(weight.shape), True, weight.sample
    # Ranks with one seed give equal layers equal values, so only those of an embedding count.
    is_table = True in weight.in_embedding
    if (is_table or is_declared or (stage.is_last and len(weight.shape) == 2)) and weight.sample:
        yield "values", weight.sample, is_declared, "embedding" * is_table


class _Model(NamedTuple):
    module: Module
    weights: dict[int, _Weight]
    tied: list[_Weight]
    signature: str
    taken: str  # a digest of the names that this rank's stages hold, if any


def _model_clues(stage: PipelineStage, weight: _Weight, models: Sequence[_Model]) -> Iterator[_Found]:
    for model in models:
        if (same := model.weights.get(id(weight.tensor))) is not None:
            yield "model", f"{model.signature}/{same.names[0]}", len(same.names) > len(weight.names), model.taken
            continue
        for tie in model.tied:
            if tie.shape != weight.shape or len(tie.names) <= len(weight.names):
                continue
            key = f"{model.signature}/{tie.names[0]}"
            is_named_alike = isinstance(stage.submod, type(model.module)) and weight.names[0] in tie.names
            can_compare = weight.sample and memory.shape_of(weight.tensor) == memory.shape_of(tie.tensor)
            if can_compare and weight.sample == tie.sample:
                yield "model", key, True, ""
            elif is_named_alike and not (can_compare and tie.sample):
                yield "model", key, False, ""


def _live_models(stages: Sequence[PipelineStage], taken: set[int]) -> Iterator[_Model]:
    """The outermost modules of this process but the stages. Nothing leads from a part to the model it was cut from."""
    objects = gc.get_objects()
    classes = {kind for kind in set(map(type, objects)) if issubclass(kind, modules.base)}
    live = [each for each in objects if type(each) in classes]
    skipped = {id(stage.submod) for stage in stages}
    for module in live:
        try:
            skipped.update(id(child) for _, child in modules.children(module))
        except (AttributeError, KeyError):  # its __init__ has not run
            skipped.add(id(module))
    for module in live:
        if id(module) in skipped:
            continue
        weights = _weights(module)
        tied = [weight for weight in weights.values() if len(weight.names) > 1]
        own = [weight.names for identity, weight in weights.items() if identity in taken]
        if tied or own:
            shapes = sorted((name, weight.shape) for weight in weights.values() for name in weight.names)
            yield _Model(module, weights, tied, _digest((type(module).__name__, shapes)), _digest(own) if own else "")


def _weights(root: Module) -> dict[int, _Weight]:
    """By their ids. Unlike `named_parameters` with `repeats`, it ends on a module that holds its own parent."""
    weights: dict[int, _Weight] = {}
    stack: list[tuple[str, Module, tuple[int, ...]]] = [("", root, ())]
    while stack:
        path, module, above = stack.pop()
        for key, parameter in modules.parameter_table(module).items():
            if parameter is not None:
                weight = weights.setdefault(id(parameter), _Weight(parameter))
                weight.names.append(join_names(path, key))
                weight.owners.append(module)
        above = (*above, id(module))
        children = [(join_names(path, key), child, above) for key, child in modules.children(module)]
        stack += [each for each in reversed(children) if id(each[1]) not in above]
    return weights


def _word_embeddings(root: Module, weights: dict[int, _Weight]) -> set[int]:
    """The id of the embedding or head of each model in a stage whose config says `tie_word_embeddings`."""
    found: set[int] = set()
    for _, module in named_modules(modules, root):
        config = getattr(module, "config", None)
        if getattr(config, "tie_word_embeddings", False) is not True:
            continue
        layers: list[Module] = []
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with contextlib.suppress(AttributeError, NotImplementedError):  # that layer was cut away
                layers.append(getattr(module, getter)())
        if not hasattr(module, "get_input_embeddings"):
            layers = [each for _, each in named_modules(modules, module) if _is_embedding(each)]
        size, owners = getattr(config, "vocab_size", None), set(map(id, layers))
        tables = [w for w in weights.values() if len(w.shape) == 2 and not owners.isdisjoint(map(id, w.owners))]
        found.update(id(weight.tensor) for weight in tables if size in (None, weight.shape[0]))
    return found if len(found) == 1 else set()  # two that are not one were untied after all


def _is_embedding(module: Module) -> bool:
    facts = modules.facts(module)
    return isinstance(module, nn.Embedding) or (facts is not None and facts.kind == "embedding")


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
