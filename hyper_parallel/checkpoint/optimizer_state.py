"""Optimizers' state by parameter name, with the functions and options of `torch.distributed.checkpoint.state_dict`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.checkpoint.holdings import LocalShard
from hyper_parallel.checkpoint.matching import SCHEDULE_OPTIONS
from hyper_parallel.checkpoint.model_state import (
    IncompatibleKeys,
    get_model_state_dict,
    held_by_name,
    set_model_state_dict,
)
from hyper_parallel.checkpoint.progress import OptimizerSlot, slots_of
from hyper_parallel.checkpoint.state_options import Described, Incoming, checked_options, is_left_empty, outgoing
from hyper_parallel.dtensor import DTensor
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.platform import Module, Tensor, autograd, memory
from hyper_parallel.platform.api.training_state import ParameterState, numeric_options
from hyper_parallel.transport.arrays import FLOAT_DTYPES
from hyper_parallel.transport.wire import Json

_STATE, _GROUPS = "state", "param_groups"


class _Trained(NamedTuple):
    name: str
    held: LocalShard
    slot: OptimizerSlot
    switches: Json  # of its group, such as `amsgrad`


def get_optimizer_state_dict(
    model: Module, optimizers: object, *, submodules: Collection[Module] | None = None, options: object = None
) -> dict[str, Any]:
    """`{"state": {name: {...}}, "param_groups": [...]}`, of one or more optimizers. For a full one, all ranks call it.

    As in torch, `submodules` has no effect on it.
    """
    chosen, state = checked_options(options), {}
    groups: dict[object, Json] = {}
    for one in _trained(model, optimizers):
        group = groups.setdefault(one.slot[:2], {**one.switches, **one.slot.info.options, "params": []})
        group["params"].append(one.name)
        if values := {key: outgoing(f"{one.name}.{key}", value, chosen) for key, value in _state_of(one)}:
            state[one.name] = values
    nested = {_STATE: state, _GROUPS: list(groups.values())}
    return {} if is_left_empty(chosen) else _flat(nested) if chosen.flatten_optimizer_state_dict else nested


def set_optimizer_state_dict(
    model: Module, optimizers: object, optim_state_dict: Mapping[str, Any], *, options: object = None
) -> None:
    """Restore state, in any layout, and each group's options. The optimizers may be fresh. All ranks call it."""
    chosen, trained = checked_options(options), {one.name: one for one in _trained(model, optimizers)}
    incoming = Incoming(_flat(optim_state_dict), model, chosen)
    entries = _by_name(incoming.entries.items())
    problems = [
        _problem(one, entries[_STATE, name], entries[_GROUPS, name], chosen.strict) for name, one in trained.items()
    ]
    incoming.refuse([*filter(None, problems), *_clashes(trained.values(), entries)], "optimizer")
    states = {name: ParameterState[Tensor]() for name in trained if entries[_STATE, name] or entries[_GROUPS, name]}
    for flat_key, value in incoming.values():
        section, name, key = _split(flat_key)
        if name in trained and section == _STATE:
            _take(trained[name], states[name], key, value)
        elif name in trained and key in (*(slot := trained[name].slot).info.options, *SCHEDULE_OPTIONS):
            slot.optimizer.set_options(slot.group, _options(slot, {key: value}))
    for optimizer in dict.fromkeys(one.slot.optimizer for one in trained.values()):
        own = [name for name in states if trained[name].slot.optimizer is optimizer]
        optimizer.restore([(trained[name].held.tensor, states[name]) for name in own])


def get_state_dict(
    model: Module, optimizers: object, *, submodules: Collection[Module] | None = None, options: object = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's and the optimizers'."""
    model_state = get_model_state_dict(model, submodules=submodules, options=options)
    return model_state, get_optimizer_state_dict(model, optimizers, options=options)


def set_state_dict(
    model: Module,
    optimizers: object,
    *,
    model_state_dict: Mapping[str, Any],
    optim_state_dict: Mapping[str, Any],
    options: object = None,
) -> IncompatibleKeys:
    """The model's, and then the optimizers'."""
    keys = IncompatibleKeys([], [])
    if model_state_dict or checked_options(options).broadcast_from_rank0:
        keys = set_model_state_dict(model, model_state_dict, options=options)
    set_optimizer_state_dict(model, optimizers, optim_state_dict, options=options)
    return keys


def _trained(model: Module, optimizers: Any) -> Iterator[_Trained]:
    """In the order of the optimizers' groups."""
    held = held_by_name(model)
    names = {id(one.tensor): name for name, one in reversed(held.items())}
    for optimizer in optimizers if isinstance(optimizers, Iterable) else [optimizers]:
        groups = getattr(optimizer, _GROUPS, None)
        for identity, slot in slots_of(optimizer, list(held.values())).items():
            group = groups[slot.group] if groups else {}
            switches = {key: value for key, value in group.items() if value is None or isinstance(value, bool)}
            yield _Trained(names[identity], held[names[identity]], slot, switches)


def _state_of(one: _Trained) -> Iterator[tuple[str, object]]:
    parameter, optimizer = one.held.tensor, one.slot.optimizer
    state, layout, shape = optimizer.state(parameter), layout_of(parameter), memory.shape_of(parameter)
    if optimizer.kind in ("adam", "muon") and not state.tensors and autograd.requires_grad(parameter):
        # What its first step would begin from, so that a fresh optimizer's state has all keys.
        dtype, device = optimizer.state_dtype(parameter) or "float32", memory.device_of(parameter)
        keys = sorted(one.slot.info.tensor_keys or ())
        state = ParameterState({key: memory.zeros(shape, dtype, device) for key in keys}, {"step": 0.0})
    for key, number in state.scalars.items():
        is_step = key == "step" and isinstance(number, float)
        yield key, memory.from_numpy(np.array(number, np.float32), "cpu") if is_step else number
    for key, tensor in state.tensors.items():
        if layout is not None and memory.shape_of(tensor) == shape:
            yield key, DTensor(layout.trim(memory.contiguous(tensor)), layout)
        elif one.held.is_whole or not memory.shape_of(tensor):
            yield key, tensor
        else:
            raise ValueError(
                f"The optimizer's '{key}' for the sharded '{one.name}' is not elementwise, so no rank has the whole "
                "of it. Use an elementwise optimizer, such as AdamW."
            )


def _flat(state: Mapping[str, Any]) -> dict[str, Any]:
    if _STATE not in state:
        return dict(state)
    flat = {f"{_STATE}.{name}.{key}": value for name, own in state[_STATE].items() for key, value in own.items()}
    for group in state.get(_GROUPS, ()):
        options = {key: value for key, value in group.items() if key != "params"}
        flat |= {f"{_GROUPS}.{name}.{key}": value for name in group["params"] for key, value in options.items()}
    return flat


def _split(flat_key: str) -> tuple[str, str, str]:
    section, _, rest = flat_key.partition(".")
    name, _, key = rest.rpartition(".")
    return section, name, key


def _by_name(entries: Iterable[tuple[str, object]]) -> dict[tuple[str, str], Json]:
    found = defaultdict[tuple[str, str], Json](dict)
    for flat_key, value in entries:
        section, name, key = _split(flat_key)
        found[section, name][key] = value
    return found


def _problem(one: _Trained, state: Json, group: Json, strict: bool) -> str | None:
    if not (state or group):
        is_needed = strict and autograd.requires_grad(one.held.tensor)
        return f"'{one.name}' is missing (the state must go by names, not by numbers)" if is_needed else None
    if memory.device_of(one.held.tensor) == "meta":
        return f"'{one.name}' has no memory yet, so set the model's state first"
    shapes = {key: value.shape for key, value in state.items() if isinstance(value, Described) and key != "step"}
    if shapes and (needed := one.slot.info.tensor_keys) is not None and not needed <= set(shapes):
        return f"'{one.name}' has {sorted(shapes)}, but this optimizer keeps {sorted(needed)}"
    for key, shape in shapes.items():
        if shape != one.held.shape and (key in (needed or ()) or (shape and not one.held.is_whole)):
            return f"the {key} of '{one.name}' has shape {shape}, not {one.held.shape}"
    return None


def _options(slot: OptimizerSlot, given: Json) -> Json:
    """The numbers, and the choices that this optimizer counts among its options, such as Muon's `nesterov`."""
    choices = (key for key, own in slot.info.options.items() if isinstance(own, bool | str | None))
    return numeric_options(given, memory.is_tensor) | {key: given[key] for key in choices if key in given}


def _clashes(trained: Iterable[_Trained], entries: dict[tuple[str, str], Json]) -> Iterator[str]:
    chosen: dict[object, object] = {}
    for one in trained:
        for key, value in _options(one.slot, entries[_GROUPS, one.name]).items():
            if key in one.slot.info.options and chosen.setdefault((*one.slot[:2], key), value) != value:
                yield f"'{one.name}' has {key}={value}, unlike others of its group here"


def _take(one: _Trained, state: ParameterState[Tensor], key: str, value: Any) -> None:
    parameter = one.held.tensor
    if not (isinstance(value, DTensor) or memory.is_tensor(value)):
        state.scalars |= {} if value is None else {key: value}
        return
    if key == "step":
        state.scalars[key] = float(memory.to_numpy(value).item())
        return
    is_elementwise = tuple(value.shape) == one.held.shape
    layout = (is_elementwise and layout_of(parameter)) or Layout(tuple(value.shape))
    if isinstance(value, DTensor):
        part = value.to_local() if value.layout == layout else layout.cut(value.full_tensor())
    else:
        part = layout.cut(value)
    dtype, shape = memory.dtype_name(part), memory.shape_of(parameter) if is_elementwise else layout.shape
    if is_elementwise and dtype in FLOAT_DTYPES:
        dtype = one.slot.optimizer.state_dtype(parameter) or dtype
    state.tensors[key] = memory.zeros(shape, dtype, memory.device_of(parameter))
    if all(part.shape):
        memory.write(state.tensors[key], part)
