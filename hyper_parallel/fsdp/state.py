"""A model's whole state, out of and into its shards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hyper_parallel.dtensor import DTensor
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.dtensor.whole import gather_whole
from hyper_parallel.fsdp.honesty import load_value
from hyper_parallel.platform import get_platform, platform_for
from hyper_parallel.platform.api import Module, Tensor
from hyper_parallel.platform.common.walk import join_names, named_modules


def full_state_dict(model: Module) -> dict[str, Any]:
    """Whole copies of the parameters and persistent buffers, in host memory, on every rank. All ranks call it."""
    memory, wholes = platform_for(model).memory, {}
    tensors = _tensors(model)
    for name, tensor in tensors.items():
        if memory.device_of(tensor) == "meta":
            raise RuntimeError(f"'{name}' is still on meta. Call hyper_parallel.materialize(model) first.")
        if id(tensor) not in wholes:
            layout = layout_of(tensor)
            whole = tensor if layout is None else gather_whole(tensor, layout, f"gathering '{name}'")
            wholes[id(tensor)] = whole if layout and memory.device_of(whole) == "cpu" else memory.copy(whole, "cpu")
    return {name: wholes[id(tensor)] for name, tensor in tensors.items()}


def load_full_state_dict(model: Module, state_dict: Mapping[str, Any], *, strict: bool = True) -> None:
    """Fill a model, sharded or not, from whole tensors or arrays that every rank has.

    What is missing, extra or of another shape is listed before anything changes. Without `strict`, only the last
    is an error. One name of a tied weight is enough.
    """
    memory = platform_for(model).memory
    tensors = _tensors(model)
    given = {id(tensor): name for name, tensor in tensors.items() if name in state_dict}
    problems = []
    if strict:
        problems += [f"'{name}' is missing" for name, tensor in tensors.items() if id(tensor) not in given]
        problems += [f"'{name}' is not in the model" for name in state_dict if name not in tensors]
    for name in given.values():
        value, layout = state_dict[name], layout_of(tensors[name])
        shape = layout.shape if layout else tuple(tensors[name].shape)
        if not (memory.is_tensor(value) or isinstance(value, (np.ndarray, DTensor))):
            problems.append(f"'{name}' is a {type(value).__name__}, not a tensor or an array")
        elif tuple(value.shape) != shape:
            problems.append(f"'{name}' has shape {tuple(value.shape)}, not {shape}")
    if problems:
        more = f"; and {len(problems) - 20} more" if len(problems) > 20 else ""
        raise ValueError(f"The state does not fit the model, which is unchanged: {'; '.join(problems[:20])}{more}.")
    for name in given.values():
        value = state_dict[name]
        load_value(tensors[name], memory.from_numpy(value, "cpu") if isinstance(value, np.ndarray) else value)


def _tensors(model: Module) -> dict[str, Tensor]:
    modules = get_platform().modules
    return {
        join_names(path, name): tensor
        for path, module in named_modules(modules, model, repeats=True)
        for table in (modules.parameter_table(module), modules.buffer_table(module))
        for name, tensor in table.items()
        if tensor is not None and name not in modules.transient_buffers(module)
    }
