"""Modules and parameters on torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.platform.api import Module, Shape
from hyper_parallel.platform.api.modules import LayerFacts
from hyper_parallel.platform.common.backend import ModuleTables
from hyper_parallel.platform.torch import deferred, private
from hyper_parallel.platform.torch.memory import NATIVE_DTYPES, TorchMemory
from hyper_parallel.transport.arrays import Array

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class TorchModules(ModuleTables):
    _children, _parameters, _buffers = private.CHILDREN, private.PARAMETERS, private.BUFFERS
    base: type = nn.Module
    forward_name = "forward"
    call_name = "__call__"
    stores_gradients = True

    def statistics(self, module: Module) -> Collection[str]:
        is_tracking = isinstance(module, private.NormWithStatistics) and module.track_running_stats
        return ("running_mean", "running_var") if is_tracking else ()

    def state_tables(self, module: Module) -> Sequence[dict[str, Tensor | None]]:
        return (vars(module)[private.BUFFERS],)

    def portable_key(self, module: Module, key: str) -> str:
        return key

    def facts(self, module: Module) -> LayerFacts[Tensor] | None:
        if isinstance(module, nn.Linear):
            return LayerFacts("linear", nn.Linear)
        if isinstance(module, nn.Embedding):
            options = [name for name in ("max_norm", "scale_grad_by_freq", "sparse") if getattr(module, name)]
            return LayerFacts("embedding", nn.Embedding, frozen_row=module.padding_idx, obstacle=", ".join(options))
        if isinstance(module, _DROPOUTS):
            return LayerFacts("dropout", next(kind for kind in _DROPOUTS if isinstance(module, kind)), rate=module.p)
        return None

    def has_hooks(self, module: Module) -> bool:
        return any(vars(module)[f"_{kind}_hooks"] for kind in ("forward", "forward_pre", "backward", "backward_pre"))

    def set_training(self, module: Any, is_training: bool) -> None:
        module.train(is_training)

    def lazy_parameter(self, shape: Shape, dtype: str, draw: Callable[[], Array]) -> tuple[Tensor, bool]:
        later = deferred.drawn_later(shape, NATIVE_DTYPES[dtype], lambda: TorchMemory().from_numpy(draw(), "cpu"))
        return nn.Parameter(
            torch.empty(shape, dtype=NATIVE_DTYPES[dtype]) if later is None else later
        ), later is not None

    def new_parameter(self, data: Tensor, requires_grad: bool = True) -> Tensor:
        return nn.Parameter(data, requires_grad)

    def set_requires_grad(self, parameter: Tensor, requires_grad: bool) -> None:
        parameter.requires_grad_(requires_grad)

    def reshaped_parameter(self, parameter: Tensor, data: Tensor) -> Tensor:
        deferred.before_cut(parameter)
        parameter.grad = None
        _swap_contents(parameter, data)  # `.data =` would keep the old shape in any graph that is still alive
        return parameter

    def set_data(self, parameter: Tensor, data: Tensor) -> None:
        with private.disable_subclasses():
            if parameter.is_meta and not data.is_meta:
                deferred.before_filling(parameter)
            if parameter.device == data.device and parameter.is_inference() == data.is_inference():
                parameter.data = data
            else:
                _swap_contents(parameter, data)

    def deferred_parameters(self) -> AbstractContextManager[object]:
        return deferred.deferring(_swap_contents)

    def initial_value(self, parameter: Tensor, device: str = "cpu", among: Sequence[Tensor] = ()) -> Tensor | None:
        return deferred.initial_value(parameter, device, among)

    def saveable(self, state: dict[str, Tensor], originals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return state

    def grad(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad

    def set_grad(self, parameter: Tensor, grad: Tensor | None) -> None:
        parameter.grad = grad


def _swap_contents(parameter: Tensor, data: Tensor) -> None:
    """Give the same Python object new contents, so that optimizers, ties and hooks keep hold of it."""
    hooks = {name: getattr(parameter, name) for name in private.TENSOR_HOOKS}
    with torch.inference_mode(False):
        data = data.clone() if data.is_inference() else data
        private.swap_tensor_impl(parameter, nn.Parameter(data, parameter.requires_grad))
    for name, table in hooks.items():
        if table is not None:
            setattr(parameter, name, table)
