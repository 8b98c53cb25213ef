"""Finds the blocks of a plan, and has the first call of each kind compared with its unsplit self.

A block is the innermost module around both ends of a split region, such as an attention or a feed-forward layer.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from hyper_parallel.core.callers import outermost, running_call
from hyper_parallel.core.wrap import Args, Kwargs, Method, WrapSlot, forward_name, wrap_forward, wrappers_of
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.placements import Shard
from hyper_parallel.platform import Module, Shape, autograd, memory, modules
from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.platform.common.walk import join_names, named_modules
from hyper_parallel.tensor_parallel import draws
from hyper_parallel.tensor_parallel.comparison import Comparison
from hyper_parallel.tensor_parallel.counts import note_counts
from hyper_parallel.tensor_parallel.layers import facts_of
from hyper_parallel.tensor_parallel.regions import SEARCH, SplitLinear, ends_of, is_on_trial
from hyper_parallel.tensor_parallel.trial import Trial

_KNOWN = "_hyper_parallel_known_kinds"  # on a block: its kind, by a summary that is quick to make
_PROVEN = "_hyper_parallel_proven"
_MOST_THIN_CALLS = 4


@dataclass
class _Kind:
    settings: Mapping[tuple[str, str], Any]  # of the first block of this kind
    place: int
    forks: frozenset[str] = frozenset()
    is_settled: bool = False
    tried: set[tuple[Shape, ...]] = field(default_factory=set)  # the arguments' shapes in calls that showed little


def watch_blocks(root: Module, mesh: DeviceMesh, check: bool) -> None:
    _wrap_blocks(root, mesh, check)
    for _, layer in _free_ends(root, "") if not _is_claimed(root) else ():
        if any(end.opens for end in ends_of(layer)):
            vars(layer)[SEARCH] = partial(_search, mesh, check)


def _wrap_blocks(root: Module, mesh: DeviceMesh, check: bool) -> list[tuple[Module, BlockCheck]]:
    kinds: dict[object, list[_Kind]] = {}
    wrapped = []
    for name, block in _blocks(root, ""):
        for _, layer in _free_ends(block, ""):
            vars(layer).pop(SEARCH, None)
        if _is_proven(block):
            vars(block)[_PROVEN] = True
        else:
            for _, member in named_modules(modules, block):
                note_counts(member)
            wrapped.append((block, BlockCheck(name, mesh, kinds, check)))
            wrap_forward(*wrapped[-1])
    return wrapped


def _search(mesh: DeviceMesh, check: bool, layer: Module) -> None:
    """Each layer may have had a plan of its own. The call that has begun by now is checked too."""
    del vars(layer)[SEARCH]
    for block, wrapper in _wrap_blocks(outermost(layer), mesh, check):
        if call := running_call(block):
            wrapper.prepare(block, *call)


class BlockCheck:
    """Goes around a block."""

    def __init__(self, name: str, mesh: DeviceMesh, kinds: dict[object, list[_Kind]], is_on: bool) -> None:
        self._name, self._mesh, self._kinds, self._is_on = name, mesh, kinds, is_on

    def __deepcopy__(self, memo: object) -> BlockCheck:
        return self

    def __call__(self, module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
        if not autograd.untraced(self.prepare, module, call, args, kwargs):
            return call(*args, **kwargs)
        try:
            return call(*args, **kwargs)
        finally:
            autograd.untraced(draws.abandon)

    def prepare(self, block: Module, call: Method, args: Args, kwargs: Kwargs) -> bool:
        """Whether the ranks will draw apart."""
        if is_on_trial():
            return False
        state = vars(block)
        rates = [value == 0 for value in state.values() if type(value) is float]
        summary = state["training"], *rates, *[id(child) for _, child in modules.children(block)]
        kind: _Kind | None = state.setdefault(_KNOWN, {}).get(summary)
        if kind is None or not kind.is_settled:
            kind = kind or self._kind_of(block)
            if not kind.is_settled and autograd.backward_id() is None:
                self._compare(kind, block, call, args, kwargs)
            state[_KNOWN][summary] = kind
            _set_forks(block, kind.forks)
        return bool(kind.forks)

    def _compare(self, kind: _Kind, block: Module, call: Method, args: Args, kwargs: Kwargs) -> None:
        tensors, group = tree_leaves((args, kwargs)), self._mesh.get_group()
        shapes = tuple(tuple(tensor.shape) for tensor in tensors[:1])
        if (
            shapes in kind.tried
            or 0 in (*shapes, ())[0]
            or any(memory.device_of(tensor) == "meta" for tensor in tensors)
        ):
            return
        if not _keeps_values(group.device_type):
            kind.is_settled = True
            return
        label = f"'{self._name}' ({type(block).__name__})" if self._name else f"this {type(block).__name__}"
        trial = Trial(block, dict(_free_ends(block, "")), group, call, (args, kwargs))
        kind.forks, is_thin = Comparison(trial, label, self._is_on).finding()
        kind.tried.add(shapes)
        kind.is_settled = not (is_thin and len(kind.tried) < _MOST_THIN_CALLS and _may_try_again(trial))

    def _kind_of(self, block: Module) -> _Kind:
        """Blocks are of one kind if they differ only in numbers that follow their place in a list."""
        members = list(named_modules(modules, block))
        settings = {(name, key): value for name, module in members for key, value in _settings(module)}
        build = tuple((name, type(each), *_shapes(each), *map(_layouts, ends_of(each))) for name, each in members)
        place = int(numbers[-1]) if (numbers := re.findall(r"\d+", self._name)) else 0
        for kind in (alike := self._kinds.setdefault((build, tuple(settings)), [])):
            steps = [(kind.settings[key], value) for key, value in settings.items() if kind.settings[key] != value]
            if all(type(a) is type(b) is int and b - a == place - kind.place for a, b in steps):
                return kind
        alike.append(_Kind(settings, place))
        return alike[-1]


def _settings(module: Module) -> Iterator[tuple[str, object]]:
    for key, value in vars(module).items():
        if type(value) in (bool, int, float, str) and not key.startswith("_"):
            yield key, value == 0 if type(value) is float else value
        elif isinstance(value, (FunctionType, BuiltinFunctionType)) and not key.startswith("_"):
            yield key, getattr(value, "__code__", value)


def _shapes(module: Module) -> Iterator[object]:
    for key, parameter in modules.parameter_table(module).items():
        if parameter is not None:
            yield key, layout.shape if (layout := layout_of(parameter)) else tuple(parameter.shape)


def _layouts(end: object) -> object:
    return (end.source, end.target, end.is_local, end.head_size) if isinstance(end, SplitLinear) else end


def _blocks(module: Module, name: str) -> Iterator[tuple[str, Module]]:
    """Inner ones first. Each must be wrapped before the next is asked for, since that takes its ends."""
    for key, child in modules.children(module):
        yield from _blocks(child, join_names(name, key))
    ends = [] if _is_claimed(module) else [end for _, layer in _free_ends(module, "") for end in ends_of(layer)]
    opening = next((end for end in ends if end.opens), None)
    if opening and any(end.closes and end is not opening for end in ends) and _is_called(module):
        yield name, module


def _free_ends(module: Module, name: str) -> Iterator[tuple[str, Module]]:
    """The ends of regions in a module, but for those of the blocks inside it."""
    if ends_of(module):
        yield name, module
    for key, child in modules.children(module):
        if not _is_claimed(child):
            yield from _free_ends(child, join_names(name, key))


def _is_claimed(module: Module) -> bool:
    return _PROVEN in vars(module) or any(isinstance(wrapper, BlockCheck) for wrapper in wrappers_of(module))


def _is_called(module: Module) -> bool:
    """A list of modules has no forward. One that is set on the object would bypass ours."""
    name = forward_name(module)
    return name not in vars(module) and getattr(type(module), name, None) is not getattr(modules.base, name, None)


def _is_proven(block: Module) -> bool:
    """Our own blocks take their sizes from their tensors. With all their projections split, a trial adds nothing."""
    for _, module in named_modules(modules, block):
        facts, ends = facts_of(module), ends_of(module)
        is_split = facts is None or any(end.closes or (end.opens and _cuts_features(end)) for end in ends)
        if not (is_split and type(module).__module__.startswith("hyper_parallel.")):
            return False
    return True


def _cuts_features(end: object) -> bool:
    return isinstance(end, SplitLinear) and end.target == Shard(-1)


def _set_forks(block: Module, forks: frozenset[str]) -> None:
    for name, layer in _free_ends(block, ""):
        state = vars(layer)
        if forks or draws.FORKS in state:
            others = state.get(draws.FORKS, frozenset()) - {state["training"]}
            state[draws.FORKS] = others | {state["training"]} if name in forks else others


def _may_try_again(trial: Trial) -> bool:
    """Only if all ranks that take part are sure to see their arguments' shapes change together."""
    others = [member for member in trial.members if member is not trial.block]
    talks = any(wrappers_of(each, WrapSlot.FSDP) or (wrappers_of(each) and not facts_of(each)) for each in others)
    return not (talks or trial.cuts_tokens)


def _keeps_values(device: str) -> bool:
    """A simulated device may keep only shapes."""
    return bool(memory.to_numpy(memory.from_numpy(np.array([251]), device) + 1)[0] == 252)
