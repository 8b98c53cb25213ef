"""Modules and parameters on torch."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.torch import private


class TorchModules:
    base: type = nn.Module
    forward_name = "forward"
    call_name = "__call__"
    stores_gradients = True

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
        names: Collection[str] = vars(module)[private.TRANSIENT_BUFFERS]
        return names

    def statistics(self, module: Module) -> Collection[str]:
        is_tracking = isinstance(module, private.NormWithStatistics) and module.track_running_stats
        return ("running_mean", "running_var") if is_tracking else ()

    def new_parameter(self, data: Tensor, requires_grad: bool = True) -> Tensor:
        return nn.Parameter(data, requires_grad)

    def set_requires_grad(self, parameter: Tensor, requires_grad: bool) -> None:
        parameter.requires_grad_(requires_grad)

    def reshaped_parameter(self, parameter: Tensor, data: Tensor) -> Tensor:
        parameter.grad = None
        _swap_contents(parameter, data)  # `.data =` would keep the old shape in any graph that is still alive
        return parameter

    def set_data(self, parameter: Tensor, data: Tensor) -> None:
        with private.disable_subclasses():
            if parameter.device == data.device:
                parameter.data = data
            else:
                _swap_contents(parameter, data)

    @contextlib.contextmanager
    def deferred_parameters(self) -> Iterator[None]:
        def defer(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            if not parameter.is_meta:
                _swap_contents(parameter, torch.empty_like(parameter, device="meta"))

        with nn.modules.module.register_module_parameter_registration_hook(defer):
            yield

    def initial_value(self, parameter: Tensor) -> Tensor | None:
        return None  # torch keeps initializers in `reset_parameters`

    def grad(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad

    def set_grad(self, parameter: Tensor, grad: Tensor | None) -> None:
        parameter.grad = grad


def _swap_contents(parameter: Tensor, data: Tensor) -> None:
    """Give the same Python object new contents, so that optimizers, ties and hooks keep hold of it."""
    hooks = {name: getattr(parameter, name) for name in private.TENSOR_HOOKS}
    with torch.inference_mode(False):
        private.swap_tensor_impl(parameter, nn.Parameter(data, parameter.requires_grad))
    for name, table in hooks.items():
        if table is not None:
            setattr(parameter, name, table)
