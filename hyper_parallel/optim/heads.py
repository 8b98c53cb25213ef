"""Finds a model's head by signs that depend neither on the order of declaration nor on the part that a rank holds."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from hyper_parallel.core.params import FEEDS_A_STAGE
from hyper_parallel.optim.layers import (
    has_rows,
    is_linear,
    is_table,
    own_parameters,
    parameters_of,
    weighty_children,
    whole_shape,
    widths_of,
)
from hyper_parallel.platform import Module, modules
from hyper_parallel.platform.common.walk import named_modules


class Guess(NamedTuple):
    heads: Sequence[Module] = ()
    doubtful: Sequence[Module] = ()  # any of these may be a head


def is_last(part: Module) -> bool:
    return not vars(part).get(FEEDS_A_STAGE) and getattr(part, "last", True) is not False


def declared_heads(layers: Sequence[Any]) -> list[Module] | None:
    """None if nothing is declared. transformers' classifiers have a head, and declare none."""
    asked = [module for module in layers if hasattr(type(module), "get_output_embeddings")]
    heads = [head for module in asked if (head := module.get_output_embeddings()) is not None]
    return heads if heads or (asked and not any(hasattr(module, "base_model") for module in asked)) else None


def guess_head(part: Module, vocabularies: Collection[int]) -> Guess:
    listed = _listed_heads(part, max(vocabularies, default=0))
    lone = _lone_head(part, vocabularies)
    heads = [*lone.heads, *listed.heads]
    return Guess(heads, [layer for layer in (*lone.doubtful, *listed.doubtful) if layer not in heads])


def _lone_head(part: Module, vocabularies: Collection[int]) -> Guess:
    """Of the linear layers that may be called last, the one whose outputs no other could take."""
    endings = list(_endings(part, is_root=True))
    if not endings:  # a table may serve as the head, or it hides in what looks like a block
        is_hidden = not vocabularies and not _is_sequential(part)
        return Guess(doubtful=list(_linear_layers(part) if is_hidden else _unlike_a_block(part, vocabularies)))
    if _is_ordered(part):
        return Guess(endings)
    inputs = list(_entries(part, is_root=True))
    dead_ends = [m for m in endings if all(width != widths_of(m)[0] for entry, width in inputs if entry is not m)]
    scoring = [m for m in endings if widths_of(m)[0] in vocabularies]
    others = [m for m in dead_ends if m not in scoring]
    if len(scoring) == 1 and (scoring[0] in dead_ends or not others):
        return Guess(scoring, others)
    if len(others) == 1 and not scoring:
        # It may instead be a side branch, such as a condition's, beside a head that gives what the model takes.
        follows_all = all(_may_lead(part, m, others[0]) for m in endings if m is not others[0])
        return Guess(others) if follows_all else Guess(doubtful=endings)
    return Guess(doubtful=scoring + others or endings)


def _may_lead(part: Module, source: Module, target: Module) -> bool:
    """Whether the widths allow a path of linear layers from the one to the other."""
    steps, reached = set(map(widths_of, _linear_layers(part))), {widths_of(source)[0]}
    while further := {outputs for outputs, inputs in steps if inputs in reached} - reached:
        reached |= further
    return widths_of(target)[1] in reached


def _listed_heads(part: Module, vocabulary: int) -> Guess:
    """Heads of one kind in a list, such as one for each codebook, look like blocks. But nothing takes their outputs."""
    inputs = {whole_shape(p)[1] for p in parameters_of([part]) if has_rows(p)}
    inputs |= {widths_of(layer)[1] for layer in _linear_layers(part)}
    heads, doubtful = list[Module](), list[Module]()
    for block in _outer_blocks(part, is_root=True):
        is_ordered = _is_ordered(block)
        for layer in _endings(block, is_root=True) if is_ordered else _linear_layers(block):
            if (outputs := widths_of(layer)[0]) not in inputs and (is_ordered or outputs == vocabulary):
                (heads if is_ordered and outputs == vocabulary else doubtful).append(layer)
    return Guess(heads, doubtful)


def _outer_blocks(module: Module, is_root: bool = False) -> Iterator[Module]:
    blocks = _blocks(module, is_root)
    for child in () if _is_leaf(module) else weighty_children(module):
        yield from [child] if child in blocks else _outer_blocks(child)


def _unlike_a_block(part: Module, vocabularies: Collection[int]) -> Iterator[Module]:
    """The layers of a last block that lead to no other, and that the blocks before it lack."""
    inputs = {widths_of(layer)[1] for layer in _linear_layers(part)}
    for _, module in named_modules(modules, part):
        blocks = _blocks(module, module is part)
        usual = {widths_of(layer) for block in blocks[:-1] for layer in _linear_layers(block)}
        for layer in _linear_layers(blocks[-1]) if blocks else ():
            outputs, _ = widths = widths_of(layer)
            if outputs not in inputs and widths not in usual and (usual or outputs in vocabularies):
                yield layer


def _is_leaf(module: Module) -> bool:
    """Or the body of a transformers model, which is known to have no head."""
    return is_table(module) or is_linear(module) or getattr(module, "base_model", None) is module


def _linear_layers(module: Module) -> Iterator[Module]:
    if not _is_leaf(module):
        yield from (layer for child in weighty_children(module) for layer in _linear_layers(child))
    elif is_linear(module) and not is_table(module) and any(map(has_rows, parameters_of([module]))):
        yield module


def _is_sequential(module: Module) -> bool:
    return any(kind.__name__ in ("Sequential", "SequentialCell") for kind in type(module).__mro__)


def _is_ordered(module: Module) -> bool:
    """Whether the structure alone says which layer is called last."""
    children = weighty_children(module)
    if _is_leaf(module) or not children:
        return True
    return (_is_sequential(module) or len(children) == 1) and _is_ordered(children[-1])


def _blocks(module: Module, is_root: bool) -> list[Module]:
    """The members of a container that are more than a layer, and numbered or of one class. A stage may have one."""
    is_numbered = all(name.isdigit() for name, _ in modules.children(module))
    if not (is_numbered or hasattr(type(module), "__iter__")) or (is_root and _is_sequential(module)):
        return []
    children = weighty_children(module)
    kinds = [type(child).__name__ for child in children]  # sharding may give each a class of its own
    return [
        child
        for child, kind in zip(children, kinds)
        if not _is_leaf(child)
        # Blocks may differ, as those with and without experts do. One of its own kind around one layer may be a head.
        if kinds.count(kind) >= min(2, len(kinds)) or (is_numbered and len(list(_linear_layers(child))) != 1)
    ]


def _endings(module: Module, is_root: bool = False) -> Iterator[Module]:
    """The linear layers that may be called last."""
    if _is_leaf(module):
        yield from _linear_layers(module)
        return
    children, blocks = weighty_children(module), _blocks(module, is_root)
    for child in children[-1:] if _is_sequential(module) else children:
        yield from () if child in blocks else _endings(child)


def _entries(module: Module, is_root: bool = False) -> Iterator[tuple[Module, int]]:
    """The layers that may take the outputs of an ending, with their inputs: all but those deep within a block."""
    if _is_leaf(module):
        yield from ((layer, widths_of(layer)[1]) for layer in _linear_layers(module))
        return
    yield from ((module, shape[1]) for shape in map(whole_shape, own_parameters(module)) if len(shape) == 2)  # an LSTM
    blocks = _blocks(module, is_root)
    for child in weighty_children(module):
        if child in blocks:
            yield from ((layer, widths_of(layer)[1]) for layer in list(_linear_layers(child))[:1])
        else:
            yield from _entries(child)
