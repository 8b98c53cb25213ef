"""Builds a model without its weights, and fills it in after sharding."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar

import numpy as np

from hyper_parallel.core.guards import as_full_tensors
from hyper_parallel.core.params import owner_of, write_part
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.parts import from_first_rank
from hyper_parallel.platform import Module, Shape, Tensor, autograd, memory, modules, ops, platform_for
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.transport.arrays import FLOAT_DTYPES

M = TypeVar("M")
Init = Callable[[str, Shape], Any]


def init_empty_weights() -> AbstractContextManager[object]:
    """Inside, new modules allocate no parameters. Their buffers are real. Shard them, then call `materialize`."""
    return modules.deferred_parameters()


def materialize(model: M, *, device: str | None = None, init: Init | Literal[False] | None = None) -> M:
    """Give memory and values to all that is still on meta, one whole parameter at a time. All ranks call it.

    Args:
        model: It need not be sharded.
        device: For what is not sharded (default: the device of the sharded part, else the best one).
        init: `init(name, shape)` returns a whole parameter as an array or tensor, the same on all ranks. Where it
            is missing or returns None, the module's own initializer runs, as on the first rank. False leaves
            zeros, for a model that is about to be loaded.
    """
    platform = platform_for(model)
    if not (init is None or init is False or callable(init)):
        raise TypeError(f"init must be a function of (name, shape), None or False, not {init!r}.")
    owned = (layout_of(p) for _, p in named_parameters(modules, model) if owner_of(p))
    meshes = (layout.splits[-1].mesh.device_type for layout in owned if layout)
    device = device or next(meshes, None) or platform.device.available()[0]
    blank: dict[str, Tensor] = {}  # what only a module's own method can fill
    for name, parameter in named_parameters(modules, model):
        if memory.device_of(parameter) == "meta":
            part = None if init is False else _initial_part(name, parameter, init)
            write_part(parameter, part, device)
            if part is None and init is not False:
                blank[name] = parameter
    for one in named_tensors(model):
        if not one.is_parameter and memory.device_of(buffer := one.tensor) == "meta":
            made = memory.zeros(tuple(buffer.shape), memory.dtype_name(buffer), device)
            modules.buffer_table(one.module)[one.key] = blank[one.name] = made
        elif not one.is_parameter and memory.device_of(buffer) != device:
            modules.buffer_table(one.module)[one.key] = memory.copy(buffer, device)
    if blank:
        _run_initializers(model, blank)
    return model


def _initial_part(name: str, parameter: Tensor, init: Init | None) -> Tensor | None:
    layout = layout_of(parameter) or Layout(memory.shape_of(parameter))
    whole = init(name, layout.shape) if init else None
    if whole is None:
        whole = modules.initial_value(parameter)
        return None if whole is None else layout.cut(from_first_rank(whole, layout, f"initialising '{name}'"))
    if tuple(np.shape(whole) if isinstance(whole, np.ndarray) else getattr(whole, "shape", ("?",))) != layout.shape:
        given = getattr(whole, "shape", type(whole).__name__)
        raise ValueError(f"init must return an array or tensor of shape {layout.shape} for '{name}', not {given}.")
    if memory.is_tensor(whole):
        return layout.cut(whole)
    return memory.from_numpy(np.asarray(whole).reshape(layout.shape or (1,))[layout.box], "cpu")


def _run_initializers(model: Module, blank: dict[str, Tensor]) -> None:
    wanted = {id(tensor) for tensor in blank.values()}
    floats = {name: tensor for name, tensor in blank.items() if memory.dtype_name(tensor) in FLOAT_DTYPES}
    for tensor in floats.values():  # so that we can tell what no initializer has reached
        write_part(tensor, memory.from_numpy(np.full(_local_shape(tensor), np.nan, np.float32), "cpu"))
    for module, methods in _initializers(model, getattr(model, "_init_weights", None), set()):
        held = [p for _, p in named_parameters(modules, module)] + list(modules.buffer_table(module).values())
        if methods and any(id(tensor) in wanted for tensor in held if tensor is not None):
            # All that is below it: GPT-2's initializer for a block also writes the weights of its children.
            with _keeping([t for t in held if t is not None and id(t) not in wanted]), as_full_tensors(module):
                for method in methods:
                    method()
    buffers = {one.name: one.tensor for one in named_tensors(model) if not one.is_parameter}
    for name, tensor in floats.items():
        current = buffers.get(name)  # an initializer may have assigned a new one
        if math.isnan(float(ops.norm([tensor if current is None else current], math.inf))):
            raise RuntimeError(
                f"Nothing initialised '{name}'. Give its module a reset_parameters method, or pass materialize an "
                "init function. For a buffer, build the model under init_empty_weights(), which keeps buffers real."
            )


def _initializers(module: Module, of_model: Any, seen: set[int]) -> Iterator[tuple[Module, list[Callable[[], Any]]]]:
    """In the order of construction, inner modules first, so that one seed gives the weights of an eager build."""
    seen.add(id(module))
    for _, child in modules.children(module):
        if id(child) not in seen:
            yield from _initializers(child, getattr(child, "_init_weights", of_model), seen)
    methods = [getattr(module, name) for name in ("reset_parameters", "_reset_parameters") if hasattr(module, name)]
    if of_model:
        methods.append(lambda: of_model(module))
    yield module, methods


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
