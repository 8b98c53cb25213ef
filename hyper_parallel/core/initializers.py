"""Fills what carries no record of how it was built, as under `torch.device("meta")`, by its modules' own methods."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from hyper_parallel.core.constructed_buffers import construct_buffers
from hyper_parallel.core.guards import as_full_tensors
from hyper_parallel.core.params import write_part
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform import Module, Shape, Tensor, autograd, memory, modules, ops
from hyper_parallel.platform.common.walk import named_modules, named_parameters
from hyper_parallel.transport.arrays import FLOAT_DTYPES
from hyper_parallel.versions import is_before

Methods = list[Callable[[], Any]]


def run_initializers(model: Module, blank: dict[str, Tensor]) -> None:
    wanted = {id(tensor) for tensor in blank.values()}
    floats = {name: tensor for name, tensor in blank.items() if memory.dtype_name(tensor) in FLOAT_DTYPES}
    for tensor in floats.values():  # so that we can tell what no initializer has reached
        write_part(tensor, memory.from_numpy(np.full(_local_shape(tensor), np.nan, np.float32), "cpu"))
    initializers = list(_initializers(model, getattr(model, "_init_weights", None), _adapter_configs(model), set()))
    for module, methods in initializers:
        held = [p for _, p in named_parameters(modules, module)] + list(modules.buffer_table(module).values())
        if methods and any(id(tensor) in wanted for tensor in held if tensor is not None):
            # All that is below it: GPT-2's initializer for a block also writes the weights of its children.
            with _keeping([t for t in held if t is not None and id(t) not in wanted]), as_full_tensors(module):
                for method in methods:
                    method()
    if is_before("transformers", "5"):
        construct_buffers(model, wanted)
    buffers = {one.name: one.tensor for one in named_tensors(model) if not one.is_parameter}
    for name, tensor in floats.items():
        current = buffers.get(name)  # an initializer may have assigned a new one
        if math.isnan(float(ops.norm([tensor if current is None else current], math.inf))):
            raise RuntimeError(
                f"Nothing initialised '{name}'. Give its module a reset_parameters method, or pass materialize an "
                "init function. For a buffer, build the model under init_empty_weights(), which keeps buffers real."
            )
    _warn_of_constructors([module for module, methods in initializers if not methods], wanted)


def _warn_of_constructors(without_methods: list[Module], filled: set[int]) -> None:
    """Nothing can see what a constructor writes to a tensor that is made on meta."""
    for module in without_methods:
        if _package(type(module).__init__) not in (_package(modules.base), "hyper_parallel", "peft") and any(
            _package(type(one.module)) == _package(modules.base) and id(one.tensor) in filled
            for one in named_tensors(module)
        ):
            warnings.warn(
                f"The layers of {type(module).__name__} were made on meta, so they get their default initialisation, "
                "and anything else that its constructor wrote is lost. Build it under init_empty_weights() to keep "
                "that, or give it a reset_parameters method.",
                stacklevel=4,
            )
            return


def _package(member: object) -> str:
    return member.__module__.partition(".")[0]


def _initializers(module: Module, of_model: Any, adapters: Any, seen: set[int]) -> Iterator[tuple[Module, Methods]]:
    """In the order of construction, inner modules first, so that one seed gives the weights of an eager build."""
    seen.add(id(module))
    added = adapter_children(module)
    for key, child in modules.children(module):
        if id(child) not in seen and (key not in added or hasattr(module, "reset_lora_parameters")):
            own = None if key in added else getattr(child, "_init_weights", of_model)
            yield from _initializers(child, own, adapters, seen)
    methods = [getattr(module, name) for name in ("reset_parameters", "_reset_parameters") if hasattr(module, name)]
    if of_model:
        methods.append(lambda: of_model(module))
    if reset := getattr(module, "reset_lora_parameters", None):
        lora = {name: config for name, config in adapters.items() if config.peft_type == "LORA"}
        methods += [partial(reset, name, config.init_lora_weights) for name, config in lora.items()]
    yield module, methods


def adapter_children(module: Module) -> set[str]:
    """Those that PEFT has added to one of its layers, other than copies of the model's own."""
    key = "adapter_layer_names"  # older versions add DoRA's on the object
    return {*getattr(type(module), key, ()), *vars(module).get(key, ())} - {"modules_to_save"}


def _adapter_configs(model: Module) -> Any:
    configs = (getattr(module, "peft_config", None) for _, module in named_modules(modules, model))
    return next(filter(None, configs), {})


@contextlib.contextmanager
def _keeping(tensors: list[Tensor]) -> Iterator[None]:
    """An initializer also overwrites what already had values."""
    copies = list(map(memory.copy, tensors))
    with autograd.no_grad():
        yield
    for tensor, copy in zip(tensors, copies):
        memory.write(tensor, copy)


def _local_shape(tensor: Tensor) -> Shape:
    layout = layout_of(tensor)
    return layout.local_shape if layout else tuple(tensor.shape)
