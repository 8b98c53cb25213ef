"""Puts adapters on our own layers, and freezes the rest."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError

from hyper_parallel.checkpoint.reader import PathLike
from hyper_parallel.core.params import STACK, replace_parameter, shadowed
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.core.wrap import Method, WrapSlot, forward_name, wrap_forward
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.errors import listed
from hyper_parallel.expert_parallel.layer import Experts
from hyper_parallel.expert_parallel.router import Router
from hyper_parallel.models.config import LoraConfig, problems_in
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.models.lora.files import DOWN, FACTOR_KEYS, GATE_UP, LINEAR, ROUTER, Place, as_ours, places_among
from hyper_parallel.models.lora.settings import (
    SETTINGS,
    is_targeted,
    new_settings,
    plain_settings,
    rank_of,
    scale_of,
    settings_of,
)
from hyper_parallel.nn import Init, Linear, WeightedLayer
from hyper_parallel.nn.low_rank import DROPOUT_KEYS, LowRank
from hyper_parallel.nn.weights import RECIPE
from hyper_parallel.platform import Module, Tensor, autograd, memory, modules, ops, platform_for
from hyper_parallel.platform.api import DTypeLike
from hyper_parallel.platform.common.walk import named_modules, named_parameters
from hyper_parallel.transport.arrays import FLOAT_DTYPES
from hyper_parallel.transport.wire import Json

M = TypeVar("M")
Places = dict[Place, Any]  # each with its module


def apply_lora(
    model: M,
    r: int | None = None,
    *,
    alpha: float | None = None,
    dropout: float | None = None,
    target_modules: Sequence[str] | None = None,
    base_dtype: DTypeLike | None = None,
    like: PathLike | None = None,
    seed: int = 0,
) -> M:
    """Freeze a model that is built of our layers, add float32 adapters to it in place, and return it.

    Call it before the optimizer is made, and best before the model is split or sharded. It may lack its weights yet.

    Args:
        r: The adapters' rank (default: 8).
        alpha: They are scaled by `alpha / r` (default: by 2).
        dropout: On their inputs, in a forward that gets `dropout_keys`.
        target_modules: The last steps of names, such as "q_proj" or "experts" (default: all linear layers but the
            head).
        base_dtype: What to store the frozen weights in.
        like: A PEFT adapter, which says where the adapters go and how large they are. `load_pretrained` loads it.
        seed: With its name, it decides an adapter's first values.
    """
    platform_for(module := model)
    names = [target_modules] if isinstance(target_modules, str) else target_modules
    given: Json = {
        "r": 8 if r is None and like is None else r,
        "alpha": alpha,
        "dropout": dropout,
        "target_modules": names,
    }
    given |= {"adapter_path": like and Source(like).name}
    try:
        lora = LoraConfig.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        raise ValueError(problems_in(error)) from None
    if not lora.is_on:
        raise ValueError("r must be at least 1.")
    is_whole = getattr(model, "first", True) and getattr(model, "last", True)
    add_adapters(module, lora, seed, is_whole, None if base_dtype is None else memory.dtype_name(base_dtype))
    return model


def add_adapters(model: Module, lora: LoraConfig, seed: int, is_whole: bool, base_dtype: str | None = None) -> None:
    """Nothing is changed unless all is sound. A part of a model takes those adapters that fall to it."""
    if settings_of(model) or any(key in FACTOR_KEYS for key in (t.key for t in named_tensors(model))):
        raise ValueError(f"This {type(model).__name__} has adapters already. Export it merged to start on new ones.")
    if not (offered := dict(_places(model))) and is_whole:
        raise TypeError(
            f"LoRA goes on the layers of hyper_parallel.nn, and this {type(model).__name__} has none. For a "
            "transformers model, or torch's own layers, use PEFT's get_peft_model."
        )
    if lora.adapter_path is None:
        settings, chosen = new_settings(lora), _chosen(offered, lora.target_modules, is_whole)
    else:
        settings, chosen = _as_stored(offered, lora, is_whole)
    _check_experts(chosen, settings)
    key_takers = _key_takers(model, chosen) if settings["lora_dropout"] else {}
    ranks = {place: (rank_of(settings, place.target), scale_of(settings, place.target)) for place in chosen}
    _check_storage(model, base_dtype)
    for _, parameter in named_parameters(modules, model):
        modules.set_requires_grad(parameter, False)
    if base_dtype:
        store_frozen_as(model, base_dtype)
    for place, module in chosen.items():
        _adapt(module, place, *ranks[place], settings["lora_dropout"], seed)
    for module, position in key_takers.values():
        wrap_forward(module, _PassingKeys(position))
    vars(model)[SETTINGS] = settings


def first_factor(seed: int, path: str, inputs: int) -> Init:
    """As wide a spread as PEFT's."""
    return Init(seed, path, (3 * inputs) ** -0.5)


def store_frozen_as(model: Module, dtype: str) -> None:
    narrowed: dict[int, Tensor] = {}
    for one in [one for one in named_tensors(model) if one.is_parameter and not autograd.requires_grad(one.tensor)]:
        old = one.tensor
        if id(old) not in narrowed and memory.dtype_name(old) in set(FLOAT_DTYPES) - {dtype}:
            is_deferred = memory.device_of(old) == "meta"
            data = memory.zeros(tuple(old.shape), dtype, "meta") if is_deferred else ops.cast(memory.alias(old), dtype)
            narrowed[id(old)] = new = modules.reshaped_parameter(old, data)
            vars(new).update({RECIPE: vars(old)[RECIPE]} if RECIPE in vars(old) else {})
        if id(old) in narrowed:
            replace_parameter(one.module, one.key, narrowed[id(old)])


def _check_storage(model: Module, dtype: str | None) -> None:
    if dtype not in (None, *FLOAT_DTYPES):
        raise ValueError(f"base_dtype must be one of {', '.join(FLOAT_DTYPES)}, not {dtype}.")
    if dtype and any(layout_of(p) and memory.dtype_name(p) != dtype for _, p in named_parameters(modules, model)):
        raise ValueError("base_dtype cannot change weights that are split or sharded already. Call apply_lora first.")


def _places(model: Module) -> Iterator[tuple[Place, Module]]:
    for path, module in named_modules(modules, model):
        for layer, kinds in (Linear, [LINEAR]), (Router, [ROUTER]), (Experts, [GATE_UP, DOWN]):
            yield from ((Place(path, kind), module) for kind in kinds if isinstance(module, layer))


def _chosen(offered: Places, targets: list[str] | None, is_whole: bool) -> Places:
    if not targets or targets == ["all-linear"]:
        return {place: m for place, m in offered.items() if place.kind is LINEAR and place.path != "lm_head"}

    def names(place: Place) -> set[str]:
        return {place.path, place.target, *(f"{place.path}.{weight}" for weight in place.kind.weights)}

    def answers(name: str, target: str) -> bool:
        return f".{name}".endswith(f".{target}") and target != "weight"

    for target in targets if is_whole else ():
        if not any(answers(name, target) for place in offered for name in names(place)):
            known = sorted({place.path.rpartition(".")[2] for place in offered})
            raise ValueError(
                f"The model has no {target!r} that takes an adapter. Those that do are {', '.join(known)}."
            )
    chosen = {p: m for p, m in offered.items() if any(answers(name, t) for name in names(p) for t in targets)}
    for place in (place for place in chosen if place.kind is GATE_UP):
        wholes, halves = (place.path, place.target), [f"{place.path}.{weight}" for weight in GATE_UP.weights]
        named = [any(answers(name, target) for name in (half, *wholes) for target in targets) for half in halves]
        if not all(named):
            raise ValueError("The gate_proj and up_proj of experts share one adapter. Name both, or neither.")
    return chosen


def _as_stored(offered: Places, lora: LoraConfig, is_whole: bool) -> tuple[Json, Places]:
    source = Source(str(lora.adapter_path))
    settings = plain_settings(source)
    for key, own, stored in ("r", lora.r, settings["r"]), ("alpha", lora.alpha, settings["lora_alpha"]):
        if own and own != stored:
            raise ValueError(f"{key} is {own:g}, but {stored:g} in {source.name}. Leave it out.")
    if "dropout" in lora.model_fields_set:
        settings["lora_dropout"] = lora.dropout
    names = as_ours(source.weights(), source.adapter() or {})
    stored_places = places_among(names)
    strays = [place.target for place in stored_places if place not in offered and is_whole]
    if strays := strays + _foreign_factors(names):
        raise ValueError(
            f"{source.name} adapts {listed(strays, most=2)}, which this model lacks or cannot adapt. Check that it is "
            "for this base. For an adapter on the embedding, use model.name: hf. One with factors for each single "
            "expert is of an older PEFT: have today's open it and save it again."
        )
    if idle := [p.path for p in stored_places if p.kind is LINEAR and not is_targeted(source.adapter() or {}, p.path)]:
        raise ValueError(
            f"{source.name} has factors for {listed(idle, most=2)}, which its config does not target, so PEFT would "
            "leave them out. Restore the config, or have PEFT open the adapter and save it again."
        )
    return settings, {place: module for place, module in offered.items() if place in stored_places}


def fits_our_layers(adapter: Source) -> bool:
    try:
        plain_settings(adapter)
        return not _foreign_factors(as_ours(adapter.weights(), adapter.adapter() or {}))
    except (ValueError, OSError):
        return False


def _foreign_factors(names: Iterable[str]) -> list[str]:
    is_foreign = re.compile(r".*\.experts\.\d+\..*").fullmatch
    return [n for n in names if ".lora_" in n and (n.rpartition(".")[2] not in FACTOR_KEYS or is_foreign(n))]


def _check_experts(chosen: Places, settings: Json) -> None:
    for place, module in chosen.items():
        if place.kind is not LINEAR and settings["lora_dropout"]:
            raise ValueError(f"The adapters of experts and routers take no dropout, as in PEFT. '{place.path}' is one.")
        if place.is_of_experts and layout_of(modules.parameter_table(module)["up_proj"]):  # type: ignore[arg-type]
            raise ValueError(f"'{place.path}' is split or sharded already. To adapt experts, call apply_lora first.")


def _adapt(module: WeightedLayer, place: Place, rank: int, scale: float, dropout: float, seed: int) -> None:
    weight: Any = modules.parameter_table(module)[place.kind.weights[0]]
    outputs, inputs = layout.shape if (layout := layout_of(weight)) else memory.shape_of(weight)
    a_shape, b_shape = (rank, inputs), (outputs, rank)
    if isinstance(module, Experts):
        inputs, outputs = (inputs, module.hidden_size) if place.kind is DOWN else (module.hidden_size, inputs)
        a_shape, b_shape = ((module.num_experts * rank, width) for width in (inputs, outputs))
        module._scales = {**module._scales, place.kind.a: scale}
    elif isinstance(module, Linear):
        module._low_rank = LowRank(scale, dropout, Init(seed, f"{place.path}.lora_dropout"))
    else:
        wrap_forward(module, partial(_routing, scale), WrapSlot.KERNEL)
    init, device = first_factor(seed, place.path, inputs), memory.device_of(weight)
    for name, shape, fill in (place.kind.a, a_shape, None), *((name, b_shape, 0) for name in place.kind.bs):
        module._add(name, shape, fill, init / name)
        factor: Any = modules.parameter_table(module)[name]
        if not isinstance(module, Linear):  # Muon takes each expert's for a matrix of its own
            vars(factor)[STACK] = stack = (shape[0] // rank, fill == 0) if place.is_of_experts else (1, False)
            vars(module)[STACK] = {**vars(module).get(STACK, {}), name: stack}
        if not {device, memory.device_of(factor)} & {"meta"} and device != memory.device_of(factor):
            modules.set_data(factor, memory.copy(factor, device))


def _routing(scale: float, router: Any, call: Method, /, *args: object) -> object:
    """A router's weight is small enough to add the product to it."""
    change = ops.matmul(router.lora_B_weight, router.lora_A_weight) * scale
    with shadowed([(router, "weight")], [router.weight + ops.cast(change, memory.dtype_name(router.weight))]):
        return call(*args)


def _key_takers(model: Module, chosen: Places) -> dict[str, tuple[Module, int]]:
    """For each adapter, the innermost module around it that gets `dropout_keys`: a recompute calls that again."""
    takers = {path: (m, at) for path, m in named_modules(modules, model) if (at := _position_of_keys(m)) is not None}
    needed = {}
    for place in chosen:
        if not (around := [path for path in takers if f"{place.path}.".startswith(f"{path}.") or not path]):
            raise ValueError(f"Dropout needs `dropout_keys`, and no module around '{place.path}' takes that argument.")
        innermost = max(around, key=len)
        needed[innermost] = takers[innermost]
    return needed


def _position_of_keys(module: Module) -> int | None:
    forwards = (vars(kind).get(forward_name(module)) for kind in type(module).__mro__)
    for names in (list(inspect.signature(each).parameters)[1:] for each in forwards if inspect.isfunction(each)):
        if "dropout_keys" in names:
            return names.index("dropout_keys")
    return None


@dataclass(frozen=True)
class _PassingKeys:
    position: int

    def __call__(self, module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
        keys = kwargs.get("dropout_keys", args[self.position] if len(args) > self.position else None)
        if keys is None and vars(module)["training"] and autograd.is_recording():
            warnings.warn("The adapters' dropout is off, since the model was given no dropout_keys.", stacklevel=1)
        layers = [(m, DROPOUT_KEYS) for _, m in named_modules(modules, module) if vars(m).get("_low_rank")]
        with shadowed(layers, [keys] * len(layers)):
            return call(*args, **kwargs)
