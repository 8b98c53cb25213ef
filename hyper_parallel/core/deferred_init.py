"""Builds a model without its weights, and fills it in after sharding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar

import numpy as np

from hyper_parallel.core.initializers import run_initializers
from hyper_parallel.core.params import owner_of, write_part
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.parts import from_first_rank
from hyper_parallel.platform import Shape, Tensor, memory, modules, platform_for
from hyper_parallel.platform.common.walk import named_parameters

M = TypeVar("M")
Init = Callable[[str, Shape], Any]


def init_empty_weights() -> AbstractContextManager[object]:
    """Inside, new modules allocate no parameters. Their buffers are real. Shard them, then call `materialize`.

    The parameters remember how they are initialised, here and until then.
    """
    return modules.deferred_parameters()


def materialize(model: M, *, device: str | None = None, init: Init | Literal[False] | None = None) -> M:
    """Give memory and values to all that is still on meta, one whole parameter at a time. All ranks call it.

    Args:
        model: It need not be sharded.
        device: For what is not sharded (default: the device of the sharded part, else the best one).
        init: `init(name, shape)` returns a whole parameter as an array or tensor, the same on all ranks. Where it
            is missing or returns None, it gets what an eager build on the first rank would give it. False
            leaves zeros, for a model that is about to be loaded.
    """
    platform = platform_for(model)
    if not (init is None or init is False or callable(init)):
        raise TypeError(f"init must be a function of (name, shape), None or False, not {init!r}.")
    owned = (layout_of(p) for _, p in named_parameters(modules, model) if owner_of(p))
    meshes = (layout.splits[-1].mesh.device_type for layout in owned if layout)
    device = device or next(meshes, None) or platform.device.available()[0]
    blank: dict[str, Tensor] = {}  # what only a module's own method can fill
    deferred = {name: p for name, p in named_parameters(modules, model) if memory.device_of(p) == "meta"}
    among = () if init else list(deferred.values())
    for name, parameter in deferred.items():
        part = _given_part(name, parameter, init) if init else None
        if part is None and init is not False:
            owner = owner_of(parameter)
            part = _own_part(name, parameter, owner.device if owner else device, among)
            blank |= {name: parameter} if part is None else {}
        write_part(parameter, part, device)
    for one in named_tensors(model):
        if not one.is_parameter and memory.device_of(buffer := one.tensor) == "meta":
            made = memory.zeros(tuple(buffer.shape), memory.dtype_name(buffer), device)
            modules.buffer_table(one.module)[one.key] = made
            if (values := _own_part(one.name, buffer, device, ())) is None:
                blank[one.name] = made
            else:
                memory.write(made, values)
        elif not one.is_parameter and memory.device_of(buffer) != device:
            modules.buffer_table(one.module)[one.key] = memory.copy(buffer, device)
    if blank:
        run_initializers(model, blank)
    return model


def _own_part(name: str, tensor: Tensor, device: str, among: Sequence[Tensor]) -> Tensor | None:
    layout = layout_of(tensor) or Layout(memory.shape_of(tensor))
    try:
        whole = modules.initial_value(tensor, device, among)
    except ValueError as error:
        raise RuntimeError(
            f"'{name}' cannot get the values of an eager build: {error}. Build its module outside "
            "init_empty_weights(), from weights that have their values, or pass materialize an init function."
        ) from error
    if whole is None or memory.shape_of(whole) != layout.shape:  # a copy of a shard has no record of the whole
        return None
    return layout.cut(from_first_rank(whole, layout, f"initialising '{name}'"))


def _given_part(name: str, parameter: Tensor, init: Init) -> Tensor | None:
    layout = layout_of(parameter) or Layout(memory.shape_of(parameter))
    if (whole := init(name, layout.shape)) is None:
        return None
    if tuple(np.shape(whole) if isinstance(whole, np.ndarray) else getattr(whole, "shape", ("?",))) != layout.shape:
        given = getattr(whole, "shape", type(whole).__name__)
        raise ValueError(f"init must return an array or tensor of shape {layout.shape} for '{name}', not {given}.")
    if memory.is_tensor(whole):
        return layout.cut(whole)
    return memory.from_numpy(np.asarray(whole).reshape(layout.shape or (1,))[layout.box], "cpu")
