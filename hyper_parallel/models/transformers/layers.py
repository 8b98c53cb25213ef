"""Recognises the parts of a transformers model that can be split."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hyper_parallel.errors import UsageError
from hyper_parallel.recompute.hugging_face import is_model

_output_dims: dict[type, int | None] = {}


def inner_model(root: nn.Module) -> Any:
    """The transformers model itself, which PEFT may have wrapped."""
    return next(module for module in root.modules() if is_model(module))


def refusal(model: Any, axis: str, cause: str) -> UsageError:
    kinds = {"tp": "tensor", "cp": "context", "ep": "expert", "pp": "pipeline"}
    return UsageError(
        f"This {model.config.model_type} model cannot take {kinds[axis]} parallelism: {cause}. Leave {axis} out, and "
        "give its ranks to another axis, such as dp_shard."
    )


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160].rstrip('.')}"


def output_dim(module: nn.Module) -> int | None:
    """The dim of a linear layer's weight that has its outputs. None for what only looks like one, such as a router."""
    weight = module._parameters.get("weight")
    if weight is None or weight.ndim != 2 or module._modules or not set(module._parameters) <= {"weight", "bias"}:
        return None
    if type(module) not in _output_dims:
        _output_dims[type(module)] = next((dim for dim in (0, 1) if _is_linear(module, dim)), None)
    return _output_dims[type(module)]


def _is_linear(module: nn.Module, dim: int) -> bool:
    small = copy.copy(module)
    weight, bias, value = (torch.linspace(-1, 2, n, device="cpu").sin() for n in (15, 3, 20))
    weight, value = weight.view(3, 5), value.view(2, 2, 5)
    vars(small).update(_parameters={}, weight=weight.T if dim else weight, bias=bias)
    note_width(small, 3)
    try:
        return torch.allclose(type(small).forward(small, value), value @ weight.T + bias, atol=1e-2)
    except Exception:
        return False


def note_width(layer: nn.Module, outputs: int) -> None:
    """Conv1D shapes its result by a number, and not by its weight."""
    if "nf" in vars(layer):
        vars(layer)["nf"] = outputs


def base_of(layer: nn.Module) -> nn.Module:
    """The layer that an adapter of PEFT's wraps, or this one."""
    return layer._modules.get("base_layer") or layer


def linear_layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """An adapter and the layer that it wraps count as one. Those of experts do not count."""
    if output_dim(base_of(module)) is not None:
        yield name, module
    elif expert_count(module) is None:
        for key, child in module.named_children():
            yield from linear_layers(child, f"{name}.{key}" if name else key)


def sizes_of(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's outputs and inputs."""
    base: Any = base_of(layer)
    first, second = base.weight.shape
    return (second, first) if output_dim(base) else (first, second)


def expert_count(module: nn.Module) -> int | None:
    """For fused experts: each of their weights has a slice for each expert, and they take tokens that have chosen.

    With transformers' experts interface those come with choices and weights. Otherwise each expert gets equally many.
    """
    count, weights = vars(module).get("num_experts"), list(module.parameters(recurse=False))
    if not (isinstance(count, int) and any(weight.ndim == 3 for weight in weights)):
        return None
    is_stacked = all(weight.shape[0] == count for weight in weights)
    return count if is_stacked and (takes_choices(module) or len(_arguments(module)) == 1) else None


def takes_choices(module: nn.Module) -> bool:
    return "has_gate" in vars(module)  # the experts interface sets it


def _arguments(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def has_weights(module: nn.Module) -> bool:
    """Those of another pipeline stage are gone."""
    return next(module.parameters(), None) is not None


def kind_of(block: nn.Module, name: str) -> tuple[object, ...]:
    """The same for layers that differ only in their place, so that one trial serves them all."""
    place = name.rpartition(".")[2]

    def settings(module: nn.Module) -> Iterator[object]:
        for key, value in vars(module).items():
            if type(value) in (bool, int, str, type(None)) and not ("layer" in key and str(value) == place):
                yield key, value

    shapes = [(path, tuple(weight.shape)) for path, weight in block.named_parameters()]
    return *shapes, *((path, type(module), *settings(module)) for path, module in block.named_modules())


def outer_lists(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    for key, child in module.named_children():
        path = f"{name}.{key}" if name else key
        if not isinstance(child, nn.ModuleList):
            yield from outer_lists(child, path)
        elif has_weights(child):
            yield path, child


def recurrent_layer(model: Any) -> str | None:
    """A layer with the short convolution that nearly all recurrences have. It only gives a refusal a name."""
    names = {id(module): name for name, module in model.named_modules()}
    for _, layers in outer_lists(model.get_decoder()):
        for owner in layers.modules():
            if any(isinstance(child, nn.Conv1d) and child.groups > 1 for child in owner.children()):
                return f"'{names[id(owner)]}' ({type(owner).__name__})"
    return None
