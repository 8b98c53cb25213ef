"""Cells and parameters on MindSpore."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import mindspore
from mindspore import Parameter, Tensor, mint, nn
from mindspore.common.initializer import initializer

from hyper_parallel.platform.api import Module, Shape
from hyper_parallel.platform.api.modules import LayerFacts
from hyper_parallel.platform.common.backend import ModuleTables
from hyper_parallel.platform.mindspore import amp, deferred, private
from hyper_parallel.platform.mindspore.memory import NATIVE_DTYPES, MindSporeMemory
from hyper_parallel.platform.mindspore.placement import on_ascend
from hyper_parallel.transport.arrays import Array

_INITIALIZER = "_hyper_parallel_initializer"
_MEMORY = MindSporeMemory()


# Cells and primitives share these names.
_ELEMENTWISE = {
    *("celu", "elu", "fastgelu", "gelu", "hshrink", "hsigmoid", "hswish", "leakyrelu", "logsigmoid", "mish", "relu"),
    *("relu6", "selu", "sigmoid", "silu", "softplus", "softshrink", "softsign", "tanh"),
}

_PORTABLE_KEYS = {
    "gamma": "weight",
    "beta": "bias",
    "embedding_table": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


class _Renamed(dict[str, Tensor]):
    """`load_param_into_net` goes by each Parameter's `name`, which need not be its path. So a file gets those."""

    names: dict[str, str]

    def items(self) -> Any:
        if sys._getframe(1).f_globals.get("__name__") != private.SERIALIZATION:
            return super().items()
        renamed = {self.names.get(key, key): value for key, value in super().items()}
        return renamed.items() if len(renamed) == len(self) else super().items()


class MindSporeModules(ModuleTables):
    _children, _parameters, _buffers = private.CHILDREN, private.PARAMETERS, private.BUFFERS
    base: type = nn.Cell
    forward_name = "construct"
    call_name = private.RUN_WITH_HOOKS  # a Cell that is differentiated starts recording only inside `__call__`
    stores_gradients = False

    def __init__(self) -> None:
        amp.install()

    def statistics(self, module: Module) -> Collection[str]:
        if isinstance(module, private.NORMS_WITH_STATISTICS):
            return "moving_mean", "moving_variance"
        return ("running_mean", "running_var", "num_batches_tracked") if hasattr(module, "track_running_stats") else ()

    def state_tables(self, module: Module) -> Sequence[dict[str, Tensor | None]]:
        return vars(module)[private.BUFFERS], vars(module)[private.PARAMETERS]  # BatchNorm's are frozen Parameters

    def portable_key(self, module: Module, key: str) -> str:
        is_layer = any(cls.__module__.startswith("mindspore.nn.layer.") for cls in type(module).__mro__)
        return _PORTABLE_KEYS.get(key, key) if is_layer else key

    def facts(self, module: Module) -> LayerFacts[Tensor] | None:
        cell: Any = module
        if origin := amp.origin_of(cell, nn.Dense):
            mixes = cell.activation is not None and _name_of(cell.activation) not in _ELEMENTWISE
            return LayerFacts(
                "linear",
                origin,
                activation=cell.activation,
                mixes_features=mixes,
                product_dtype=amp.product_dtype,
            )
        if origin := amp.origin_of(cell, mint.nn.Linear):
            return LayerFacts("linear", origin)
        if origin := amp.origin_of(cell, nn.Embedding):  # its padding_idx only sets the initial value
            return LayerFacts("embedding", origin, "embedding_table")
        if origin := amp.origin_of(cell, mint.nn.Embedding):
            options = [name for name in ("max_norm", "scale_grad_by_freq") if getattr(cell, name)]
            row = None if cell.padding_idx is None else cell.padding_idx % cell.num_embeddings
            return LayerFacts("embedding", origin, frozen_row=row, obstacle=", ".join(options))
        if isinstance(module, nn.Dropout):
            return LayerFacts("dropout", nn.Dropout, rate=1 - cell.keep_prob if cell.p is None else cell.p)
        if isinstance(module, mint.nn.Dropout):
            return LayerFacts("dropout", mint.nn.Dropout, rate=cell.p)
        return None

    def has_hooks(self, module: Module) -> bool:
        return any(getattr(module, f"_{kind}_hook") for kind in ("forward", "forward_pre", "backward", "backward_pre"))

    def set_training(self, module: Any, is_training: bool) -> None:
        module.set_train(is_training)

    def lazy_parameter(self, shape: Shape, dtype: str, draw: Callable[[], Array]) -> tuple[Tensor, bool]:
        return mindspore.Parameter(initializer(deferred.Drawn(draw), shape, NATIVE_DTYPES[dtype])), True

    def new_parameter(self, data: Tensor, requires_grad: bool = True) -> Tensor:
        return _parameter(data, None, requires_grad)

    def set_requires_grad(self, parameter: Tensor, requires_grad: bool) -> None:
        cast(Parameter, parameter).requires_grad = requires_grad

    def reshaped_parameter(self, parameter: Tensor, data: Tensor) -> Tensor:
        # After `.data =` autograd would keep the old shape, so this has to be a new Parameter.
        old = cast(Parameter, parameter)
        new = _parameter(data, old.name, old.requires_grad)
        vars(new)[_INITIALIZER] = _initializer_of(old)
        _retire(old)
        return new

    def set_data(self, parameter: Tensor, data: Tensor) -> None:
        if parameter.has_init:
            parameter.init = None
            cast(Parameter, parameter).init_mode = None
        parameter.data = data

    def deferred_parameters(self) -> AbstractContextManager[object]:
        return deferred.deferring()

    def initial_value(self, parameter: Tensor, device: str = "cpu", among: Sequence[Tensor] = ()) -> Tensor | None:
        recipe = _initializer_of(parameter)
        return initializer(recipe[0], recipe[1], parameter.dtype).init_data() if recipe else None

    def saveable(self, state: dict[str, Tensor], originals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for key in originals:
            vars(state[key])[private.BUFFER_MARK] = True  # save_checkpoint takes no other plain tensor
        names = {key: p.name for key, p in originals.items() if isinstance(p, Parameter) and p.name not in state}
        if not names:
            return state
        renamed = _Renamed(state)
        renamed.names = names
        return renamed

    def grad(self, parameter: Tensor) -> Tensor | None:
        return None

    def set_grad(self, parameter: Tensor, grad: Tensor | None) -> None:
        pass


def _name_of(activation: object) -> str:
    return type(activation).__name__.partition("Opt")[0].lower()  # amp level O1 makes a TanhOpt of a Tanh


def _parameter(data: Tensor, name: str | None, requires_grad: bool) -> Parameter:
    """On the device of `data`. Left to itself, Parameter copies a tensor to the host."""
    if not on_ascend() or _MEMORY.device_of(data) == "meta":
        return Parameter(data, name=name, requires_grad=requires_grad)
    blank = _MEMORY.zeros(data.shape, _MEMORY.dtype_name(data), "meta")
    parameter = Parameter(blank, name=name, requires_grad=requires_grad)
    # A part of a larger tensor would keep all of that alive. The allocator rounds sizes up.
    is_part = data.storage_offset() or data.untyped_storage().nbytes() > data.nbytes + 1024
    parameter.data = _MEMORY.copy(data) if is_part or not data.is_contiguous() else _MEMORY.alias(data)
    return parameter


def _initializer_of(parameter: Tensor) -> Any:
    if isinstance(parameter, Parameter) and parameter.has_init:
        return deferred.initializer_of(parameter), parameter.shape
    return vars(parameter).get(_INITIALIZER)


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
