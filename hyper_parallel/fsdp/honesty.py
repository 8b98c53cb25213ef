"""Keeps a plain shard from passing for the whole in the framework's own tools."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from hyper_parallel.dtensor import DTensor
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.norms import any_rank, whole_norms
from hyper_parallel.dtensor.parts import from_first_rank, padded_part
from hyper_parallel.dtensor.whole import gather_whole
from hyper_parallel.dtensor.writing import BEFORE_WRITE
from hyper_parallel.fsdp.parameter import sharded_parameter_of
from hyper_parallel.fsdp.reduction import DEFERRING
from hyper_parallel.fsdp.table import GatheringTable
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Module, Shape, Tensor
from hyper_parallel.platform.common.walk import named_parameters

# The names under which modules initialise their weights, Hugging Face's included.
_INITIALIZERS = (
    "apply",
    "reset_parameters",
    "_reset_parameters",
    "init_weights",
    "_init_weights",
    "initialize_weights",
)


class Layouts:
    """Answers a backend's questions about split parameters."""

    def of(self, parameter: Tensor) -> Layout | None:
        return layout_of(parameter)

    def shape(self, layout: Layout) -> Shape:
        return layout.shape

    def place(self, layout: Layout) -> str:
        return str(layout.box)

    def gather(self, stored: Tensor, layout: Layout) -> Tensor:
        return gather_whole(stored, layout, "gathering a parameter to initialise it")

    def cut(self, whole: Tensor, layout: Layout, like: Tensor) -> Tensor:
        return padded_part(whole, layout, like)

    def load(self, parameter: Tensor, whole: Tensor, layout: Layout) -> None:
        write_part(parameter, layout.cut(from_first_rank(whole, layout, "initialising a parameter")))

    def norms(self, local: Sequence[Tensor], layouts: Sequence[Layout], order: float) -> list[Tensor]:
        return whole_norms(local, layouts, order)

    def any(self, flag: Tensor, layouts: Sequence[Layout]) -> Tensor:
        return any_rank(flag, layouts)

    def before_step(self, parameters: Callable[[], Sequence[Tensor]]) -> None:
        for parameter in map(sharded_parameter_of, parameters() if DEFERRING else ()):
            if parameter and parameter.unit in DEFERRING:
                raise RuntimeError(
                    f"The optimizer stepped while {parameter.unit.label} still holds gradients back. Call "
                    "set_requires_gradient_sync(True) before the last backward, or discard_deferred_gradients()."
                )


@functools.cache
def install_guards() -> None:
    get_platform().guards.install(Layouts())


class _Keeper:
    """Does for the sharded parameters of one module what the framework does for the others."""

    def __init__(self, table: GatheringTable) -> None:
        self._table = table

    def parameters(self) -> dict[str, Tensor]:
        return {name: parameter.shard for name, parameter in self._table.sharded.items()}

    def hidden(self) -> AbstractContextManager[None]:
        return self._table.without_shards()

    def state(self, name: str) -> DTensor:
        parameter = self._table.sharded[name]
        return DTensor(parameter.layout.trim(parameter.shard), parameter.layout)

    def load(self, name: str, value: object) -> None:
        load_value(self._table.sharded[name].shard, value)

    def replace(self, name: str, data: Tensor, is_empty: bool) -> None:
        platform, parameter = get_platform(), self._table.sharded[name]
        memory, unit = platform.memory, parameter.unit
        if is_empty and memory.device_of(data) != "meta":
            write_part(parameter.shard, None)
            unit.acts_whole = True
            platform.guards.act_whole(parameter.shard, True)
        else:
            platform.modules.set_data(parameter.shard, memory.contiguous(data))
            unit.replaced(parameter, was_deferred=False)


def guard_module(module: Module, table: GatheringTable) -> None:
    install_guards()
    get_platform().guards.guard_module(module, _Keeper(table))


def guard_initializers(module: Module) -> None:
    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def initialize(*args: Any, **kwargs: Any) -> Any:
            with acting_whole(module):
                return method(*args, **kwargs)

        return initialize

    for name in _INITIALIZERS:
        if callable(getattr(type(module), name, None)) and name not in vars(module):
            vars(module)[name] = guarded(getattr(module, name))


@contextlib.contextmanager
def acting_whole(module: Module) -> Iterator[None]:
    """Inside, a split parameter has its whole shape, and what is written to it lands on the right ranks."""
    install_guards()
    platform = get_platform()
    split = [p for _, p in named_parameters(platform.modules, module) if layout_of(p) is not None]
    switched = [parameter for parameter in split if not platform.guards.act_whole(parameter, True)]
    try:
        yield
    finally:
        for parameter in switched:
            sharded = sharded_parameter_of(parameter)
            platform.guards.act_whole(parameter, sharded is not None and sharded.unit.acts_whole)


def load_value(parameter: Tensor, value: object) -> None:
    """Fill a parameter from a DTensor, or from a whole tensor that every rank has."""
    memory = get_platform().memory
    layout = layout_of(parameter) or Layout(tuple(parameter.shape))
    if not (isinstance(value, DTensor) or memory.is_tensor(value)):
        raise ValueError(f"expected a tensor or a DTensor, not a {type(value).__name__}")
    if tuple(value.shape) != layout.shape:
        raise ValueError(f"its shape is {layout.shape} in the model, but {tuple(value.shape)} in the state")
    if isinstance(value, DTensor):
        write_part(parameter, value.to_local() if value.layout == layout else layout.cut(value.full_tensor()))
    else:
        write_part(parameter, layout.cut(value))


def write_part(parameter: Tensor, part: Tensor | None, device: str | None = None) -> None:
    """Write this rank's values, without padding. A deferred parameter gets its memory first."""
    platform, sharded = get_platform(), sharded_parameter_of(parameter)
    memory = platform.memory
    is_deferred = memory.device_of(parameter) == "meta"
    if is_deferred:
        shape = sharded.shard_shape if sharded else memory.shape_of(parameter)
        device = sharded.unit.shard_device if sharded else device or platform.device.available()[0]
        platform.modules.set_data(parameter, memory.zeros(shape, memory.dtype_name(parameter), device))
    if part is not None and all(part.shape):
        memory.write(parameter, part)
    if sharded:
        sharded.unit.loads += 1
        if is_deferred:
            sharded.unit.replaced(sharded, was_deferred=True)


def _before_write(parameter: Tensor) -> None:
    if sharded_parameter_of(parameter):
        write_part(parameter, None)


BEFORE_WRITE.append(_before_write)
