"""Lists a model's tensors, and takes its full state out of and into its shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.core.params import load_value
from hyper_parallel.dtensor import DTensor
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.dtensor.parts import gather_whole
from hyper_parallel.errors import listed
from hyper_parallel.platform import Module, Tensor, memory, modules, platform_for
from hyper_parallel.platform.common.walk import join_names, named_modules


class NamedTensor(NamedTuple):
    path: str  # of the module
    module: Module
    key: str
    tensor: Tensor
    is_parameter: bool
    is_persistent: bool

    @property
    def name(self) -> str:
        return join_names(self.path, self.key)


def named_tensors(model: Module, *, repeats: bool = False) -> Iterator[NamedTensor]:
    """Each module's parameters, as shards, and then its buffers. With `repeats`, under each of the module's names."""
    for path, module in named_modules(modules, model, repeats=repeats):
        for table, is_parameter in (modules.parameter_table(module), True), (modules.buffer_table(module), False):
            for key, tensor in table.items():
                if tensor is not None:
                    yield NamedTensor(
                        path, module, key, tensor, is_parameter, key not in modules.transient_buffers(module)
                    )


def full_state_dict(model: Module) -> dict[str, Any]:
    """Whole copies of the parameters and persistent buffers, in host memory, on every rank. All ranks call it."""
    platform_for(model)
    wholes = {}
    tensors = _tensors(model)
    for name, tensor in tensors.items():
        if memory.device_of(tensor) == "meta":
            raise RuntimeError(f"'{name}' is still on meta. Call hyper_parallel.materialize(model) first.")
        if id(tensor) not in wholes:
            layout = layout_of(tensor)
            whole = tensor if layout is None else gather_whole(tensor, layout, f"gathering '{name}'")
            wholes[id(tensor)] = whole if layout and memory.device_of(whole) == "cpu" else memory.copy(whole, "cpu")
    return modules.saveable({name: wholes[id(tensor)] for name, tensor in tensors.items()}, tensors)


def load_full_state_dict(model: Module, state_dict: Mapping[str, Any], *, strict: bool = True) -> None:
    """Fill a model, sharded or not, from whole tensors or arrays that every rank has.

    What is missing, extra or of another shape is listed before anything changes. Without `strict`, only the last
    is an error. One name of a tied weight is enough.
    """
    platform_for(model)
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
        raise ValueError(f"The state does not fit the model, which is unchanged: {listed(problems, '; ', 20)}.")
    for name in given.values():
        value = state_dict[name]
        load_value(tensors[name], memory.from_numpy(value, "cpu") if isinstance(value, np.ndarray) else value)


def _tensors(model: Module) -> dict[str, Tensor]:
    return {one.name: one.tensor for one in named_tensors(model, repeats=True) if one.is_persistent}
