"""A model's state dict, with the functions and options of `torch.distributed.checkpoint.state_dict`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from hyper_parallel.checkpoint.holdings import LocalShard, holdings, make_writable, without_wrappers
from hyper_parallel.checkpoint.state_options import Described, Incoming, checked_options, is_left_empty, outgoing
from hyper_parallel.core.params import load_value
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.platform import Module, autograd, memory, modules
from hyper_parallel.platform.common.walk import named_modules


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def get_model_state_dict(
    model: Module, *, submodules: Collection[Module] | None = None, options: object = None
) -> dict[str, Any]:
    """`model.state_dict()` without the names of wrappers, as `options` ask. For a full one, all ranks call it."""
    chosen, held = checked_options(options), held_by_name(model)
    state = {without_wrappers(key): value for key, value in _own_state(model).items()}
    if chosen.ignore_frozen_params:
        state = {key: value for key, value in state.items() if not (key in held and _is_frozen(held[key]))}
    names = {key: key for key in state}
    if submodules:
        paths = [without_wrappers(path) for path, module in named_modules(modules, model) if module in submodules]
        starts = [f"{path}." if path else "" for path in paths]
        cut = not chosen.keep_submodule_prefixes
        names = {key[len(start) * cut :]: key for key in state for start in starts if key.startswith(start)}
    state = {name: outgoing(key, state[key], chosen) for name, key in names.items()}
    if is_left_empty(chosen):
        return {}
    originals = {name: held[key].tensor for name, key in names.items() if key in held}
    return modules.saveable(state, originals) if chosen.full_state_dict else state


def set_model_state_dict(
    model: Module, model_state_dict: Mapping[str, Any], *, options: object = None
) -> IncompatibleKeys:
    """Fill a model, with memory or without, from DTensors in any layout or from whole tensors. All ranks call it.

    What does not fit is listed before anything changes. One name of a tied weight is enough.
    """
    chosen, held = checked_options(options), held_by_name(model)
    incoming = Incoming({without_wrappers(key): value for key, value in model_state_dict.items()}, model, chosen)
    own, given = {without_wrappers(key): key for key in _own_state(model)}, incoming.entries
    filled = {id(held[key]) for key in given if key in held}
    missing = [key for key in own if key not in given and not (key in held and id(held[key]) in filled)]
    missing = [key for key in missing if not (chosen.ignore_frozen_params and key in held and _is_frozen(held[key]))]
    unexpected = [key for key in given if key not in own]
    problems = [f"'{key}' is missing" for key in missing] + [f"'{key}' is not in the model" for key in unexpected]
    problems = problems if chosen.strict else []
    for key in (key for key in given if key in own and key in held):
        if not isinstance(given[key], Described):
            problems.append(f"'{key}' is a {type(given[key]).__name__}, not a tensor")
        elif given[key].shape != held[key].shape:
            problems.append(f"'{key}' has shape {given[key].shape}, not {held[key].shape}")
    incoming.refuse(problems, "model")
    others = {}  # such as a module's extra state
    for key, value in incoming.values():
        if key in own and key in held:
            if memory.device_of(held[key].tensor) == "meta" or not memory.is_contiguous(held[key].tensor):
                make_writable(held[key], incoming.device)
            load_value(held[key].tensor, value)
        elif key in own:
            others[own[key]] = value
    if others:
        model.load_state_dict(others, strict=False)  # type: ignore[attr-defined]
    return IncompatibleKeys(missing, unexpected)


def held_by_name(model: Module) -> dict[str, LocalShard]:
    """Under the framework's own names, where a checkpoint has torch's."""
    held = {id(one.tensor): one for one in holdings(model)}
    tensors = named_tensors(model, repeats=True)
    return {without_wrappers(one.name): held[id(one.tensor)] for one in tensors if one.is_persistent}


def _own_state(model: Any) -> dict[str, Any]:
    return dict(model.state_dict())


def _is_frozen(held: LocalShard) -> bool:
    """MindSpore keeps a norm's statistics as frozen parameters, and torch as buffers."""
    is_statistic = any(key in modules.statistics(module) for module, key in held.places)
    return held.is_parameter and not (is_statistic or autograd.requires_grad(held.tensor))
