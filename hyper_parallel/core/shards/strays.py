"""Notices parameters that are trained beside shards, although they lie outside every sharded module.

The user may reduce their gradients, or want them to differ. So only those that start equal and move apart raise.
"""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np

from hyper_parallel.core.callers import outermost
from hyper_parallel.core.params import KEPT_EQUAL, ParamOwner, owner_of
from hyper_parallel.core.replicas import differs, folded
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.errors import RankDivergenceError
from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory, modules, ops
from hyper_parallel.platform.common.transfers import check_later
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.transport.arrays import Array

_STEPS, _IS_APART = "_hyper_parallel_steps", "_hyper_parallel_is_apart"
_neighbours: weakref.WeakValueDictionary[int, ParamOwner] = weakref.WeakValueDictionary()  # by a parameter's id
_narrow: weakref.WeakValueDictionary[int, ParamOwner] = weakref.WeakValueDictionary()  # the same, for the outer unit
_ADVICE = (
    "It lies outside every sharded module, so nothing reduces its gradient. Apply fully_shard to the whole model, or "
    "pass it in ignored_params if you look after it yourself."
)
_PLANNED_ADVICE = (
    "A plan has split it, but nothing reduces its gradient among the ranks that hold the same part: it is in "
    "ignored_params, outside every sharded module, or sharded over too few ranks. Apply fully_shard to its module "
    "first, over all those ranks, as for experts over the data-parallel dimension. Or reduce the gradient yourself."
)


def note_neighbours(module: Module, owner: ParamOwner) -> None:
    """In a sharded module's first forward, if no other is around it. They may have an optimizer of their own."""
    for _, parameter in named_parameters(modules, outermost(module)):
        own = owner_of(parameter)
        table = _neighbours if own is None else _narrow if _is_narrow(parameter, own, owner) else None
        if table is not None and id(parameter) not in table:
            table[id(parameter)] = owner
            weakref.finalize(parameter, table.pop, id(parameter), None)


def _is_narrow(parameter: Tensor, own: ParamOwner, outer: ParamOwner) -> bool:
    """Whether a plan has cut it, and that and its unit together cover fewer ranks than read different samples."""
    layout = layout_of(parameter)
    planned = [split.mesh.size() for split in layout.splits if split.dim is not None][:-1] if layout else []
    return bool(planned) and math.prod(planned) * own.mesh.size() < outer.mesh.size()


def compare_strays(parameters: Sequence[Tensor], owner: ParamOwner | None) -> None:
    """Before each step. It compares the ranks of the owner's mesh before steps 1, 2, 4, 8 and so on."""
    if not (owner := owner or _neighbours.get(id(parameters[0]))):
        return
    _compare({index: parameter for index, parameter in enumerate(parameters) if _is_stray(parameter)}, owner)


def compare_narrow(parameters: Sequence[Tensor]) -> None:
    """The same for experts whose own unit leaves out some of their replicas."""
    if _narrow and (found := {index: p for index, p in enumerate(parameters) if id(p) in _narrow}):
        _compare(found, _narrow[id(next(iter(found.values())))])


def _compare(strays: dict[int, Tensor], owner: ParamOwner) -> None:
    for parameter in strays.values():
        vars(parameter)[_STEPS] = vars(parameter).get(_STEPS, 0) + 1
    due = {index: p for index, p in strays.items() if vars(p)[_STEPS].bit_count() == 1 and not vars(p).get(_IS_APART)}
    for axis in [axis for axis in owner.mesh.axes if axis.size() > 1] if due else ():
        samples = [folded(parameter, layout_of(parameter), axis.device_type) for parameter in due.values()]
        own, ranks = ops.cat(samples, 0), axis.get_group().ranks
        group = get_platform().comm.group(ranks, axis.device_type, "checks")
        tables = group.all_gather([own], [(len(ranks), own.shape[0])], "comparing parameters that are not sharded")()
        notes = [(index, parameter, vars(parameter)[_STEPS] == 1) for index, parameter in due.items()]
        check_later(partial(_check, notes, np.cumsum([sample.shape[0] for sample in samples])), tables)


def _is_stray(parameter: Tensor) -> bool:
    is_excused = vars(parameter).get(KEPT_EQUAL) and not _is_planned(parameter)
    return owner_of(parameter) is None and not is_excused and autograd.requires_grad(parameter)


def _is_planned(parameter: Tensor) -> bool:
    """A plan has cut it, as it does experts. So it is a part of one model, even in ignored_params."""
    layout = layout_of(parameter)
    return layout is not None and any(split.dim is not None for split in layout.splits)


def _check(notes: Sequence[tuple[int, Tensor, bool]], ends: Array, table: Array) -> None:
    for (index, parameter, is_first), values in zip(notes, np.split(table, ends[:-1], 1)):
        if not vars(parameter).get(_IS_APART) and any(
            differs(values[values[:, 0] == box, 1:]) for box in set(values[:, 0])
        ):
            name = f"The optimizer's parameter {index}, of shape {memory.shape_of(parameter)},"
            advice = _PLANNED_ADVICE if _is_planned(parameter) else _ADVICE
            if not is_first:
                raise RankDivergenceError(f"{name} has moved apart on the ranks. {advice}")
            vars(parameter)[_IS_APART] = True
            warnings.warn(f"{name} differs between the ranks. {advice}", stacklevel=2)
