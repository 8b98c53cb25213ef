"""Notices parameters that are trained beside shards, although they lie outside every sharded module.

The user may reduce their gradients, or want them to differ. So only those that start equal and move apart raise.
"""

from __future__ import annotations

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
_ADVICE = (
    "It lies outside every sharded module, so nothing reduces its gradient. Apply fully_shard to the whole model, or "
    "pass it in ignored_params if you look after it yourself."
)


def note_neighbours(module: Module, owner: ParamOwner) -> None:
    """In a sharded module's first forward, if no other is around it. They may have an optimizer of their own."""
    model = outermost(module)
    for _, parameter in named_parameters(modules, model) if model is not module else ():
        if owner_of(parameter) is None and id(parameter) not in _neighbours:
            _neighbours[id(parameter)] = owner
            weakref.finalize(parameter, _neighbours.pop, id(parameter), None)


def compare_strays(parameters: Sequence[Tensor], owner: ParamOwner | None) -> None:
    """Before each step. It compares the ranks of the owner's mesh before steps 1, 2, 4, 8 and so on."""
    if not (owner := owner or _neighbours.get(id(parameters[0]))):
        return
    strays = {index: parameter for index, parameter in enumerate(parameters) if _is_stray(parameter)}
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
    return owner_of(parameter) is None and not vars(parameter).get(KEPT_EQUAL) and autograd.requires_grad(parameter)


def _check(notes: Sequence[tuple[int, Tensor, bool]], ends: Array, table: Array) -> None:
    for (index, parameter, is_first), values in zip(notes, np.split(table, ends[:-1], 1)):
        if not vars(parameter).get(_IS_APART) and any(
            differs(values[values[:, 0] == box, 1:]) for box in set(values[:, 0])
        ):
            name = f"The optimizer's parameter {index}, of shape {memory.shape_of(parameter)},"
            if not is_first:
                raise RankDivergenceError(f"{name} has moved apart on the ranks. {_ADVICE}")
            vars(parameter)[_IS_APART] = True
            warnings.warn(f"{name} differs between the ranks. {_ADVICE}", stacklevel=2)
