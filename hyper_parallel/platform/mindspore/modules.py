"""Cells and parameters on MindSpore."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any, cast

from mindspore import Parameter, Tensor, nn
from mindspore.common.initializer import initializer
from mindspore.nn.utils import no_init_parameters

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.shard_parameter import shard_class

_INITIALIZER = "_hyper_parallel_initializer"


class MindSporeModules:
    base: type = nn.Cell
    forward_name = "construct"
    call_name = private.RUN_WITH_HOOKS  # a Cell that is differentiated starts recording only inside `__call__`
    stores_gradients = False

    def children(self, module: Module) -> Iterator[tuple[str, Module]]:
        return ((name, child) for name, child in vars(module)[private.CHILDREN].items() if child is not None)

    def parameter_table(
        self, module: Module, replacement: dict[str, Tensor | None] | None = None
    ) -> dict[str, Tensor | None]:
        if replacement is not None:
            vars(module)[private.PARAMETERS] = replacement
        table: dict[str, Tensor | None] = vars(module)[private.PARAMETERS]
        return table

    def buffer_table(self, module: Module) -> dict[str, Tensor | None]:
        table: dict[str, Tensor | None] = vars(module)[private.BUFFERS]
        return table

    def transient_buffers(self, module: Module) -> Collection[str]:
        names: Collection[str] = getattr(module, private.TRANSIENT_BUFFERS)  # made on first use
        return names

    def statistics(self, module: Module) -> Collection[str]:
        if isinstance(module, private.NORMS_WITH_STATISTICS):
            return "moving_mean", "moving_variance"
        return ("running_mean", "running_var", "num_batches_tracked") if hasattr(module, "track_running_stats") else ()

    def new_parameter(self, data: Tensor, requires_grad: bool = True) -> Tensor:
        return Parameter(data, requires_grad=requires_grad)

    def set_requires_grad(self, parameter: Tensor, requires_grad: bool) -> None:
        cast(Parameter, parameter).requires_grad = requires_grad

    def reshaped_parameter(self, parameter: Tensor, data: Tensor) -> Tensor:
        # After `.data =` autograd would keep the old shape, so this has to be a new Parameter.
        old = cast(Parameter, parameter)
        new = Parameter(data, name=old.name, requires_grad=old.requires_grad)
        vars(new)[_INITIALIZER] = _initializer_of(old)
        new.__class__ = shard_class(type(new))
        _retire(old)
        return new

    def set_data(self, parameter: Tensor, data: Tensor) -> None:
        if parameter.has_init:
            parameter.init = None
            cast(Parameter, parameter).init_mode = None
        parameter.data = data

    def deferred_parameters(self) -> AbstractContextManager[object]:
        return no_init_parameters()

    def initial_value(self, parameter: Tensor) -> Tensor | None:
        recipe = _initializer_of(parameter)
        return initializer(recipe[0], recipe[1], parameter.dtype).init_data() if recipe else None

    def grad(self, parameter: Tensor) -> Tensor | None:
        return None

    def set_grad(self, parameter: Tensor, grad: Tensor | None) -> None:
        pass


def _initializer_of(parameter: Tensor) -> Any:
    return (parameter.init, parameter.shape) if parameter.has_init else vars(parameter).get(_INITIALIZER)


def _retire(parameter: Parameter) -> None:
    """Make a replaced parameter raise when it is trained: `value_and_grad` would give it zeros for ever."""
    name = parameter.name

    def refuse(grad: Tensor) -> None:
        raise RuntimeError(
            f"Parameter '{name}' was replaced when its Cell was sharded, so training it changes nothing. Build the "
            "optimizer and value_and_grad after sharding, from model.trainable_params()."
        )

    if parameter.requires_grad:
        parameter.register_hook(refuse)
