"""Keeps a deferred Parameter's initializer in step with what its Cell's constructor does to it.

MindSpore offers no hook for that, so Parameter has other methods for as long as parameters are deferred.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor
from mindspore.common.initializer import Initializer, initializer
from mindspore.nn.utils import no_init_parameters

from hyper_parallel.platform.common.set_aside import SMALL, set_aside
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.transport.arrays import Array

_MEMORY = MindSporeMemory()
_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "matmul")
_OPERATORS = {"__neg__", "__getitem__", "__setitem__", *(f"__{s}{op}__" for op in _ARITHMETIC for s in ("", "r", "i"))}
_NO_VALUES = ("uninitialized", "device_address] is null")  # in MindSpore's errors


class Drawn(Initializer):
    def __init__(self, draw: Callable[[], Array]) -> None:
        super().__init__()
        self._draw = draw

    def _initialize(self, array: Array) -> None:
        array[...] = self._draw().reshape(array.shape)


class _Repeated(Initializer):
    """Gives a copied Parameter the values of the original. MindSpore's initializers take their seeds from numpy."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self._inner = inner
        self._state: Any = None

    def _initialize(self, array: Array) -> None:
        current, is_first = np.random.get_state(), self._state is None
        self._state = self._state or current
        np.random.set_state(self._state)
        self._inner(array)
        if not is_first:
            np.random.set_state(current)


def initializer_of(parameter: Any) -> Initializer:
    """Of a deferred Parameter. Its `init` is only the one that it was made with."""
    given = parameter.init_mode
    if _MEMORY.storage_key(parameter):  # from `.data =` or `assign_value`
        return Drawn(_MEMORY.host_array(parameter).copy().view)
    if given is None or isinstance(given, Parameter):
        return parameter.init  # type: ignore[no-any-return]
    return given.init if given.has_init else Drawn(given.asnumpy)  # from `set_data`


def _defer(parameter: Any, init: Initializer) -> None:
    parameter.init, parameter.init_mode = init, initializer(init, parameter.shape, parameter.dtype)


def _fill(value: object) -> None:
    if isinstance(value, Parameter) and value.has_init:
        _defer(value, initializer_of(value))
        value.init_data()


def _filled_first(method: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        for value in args:
            _fill(value)
        return method(*args, **kwargs)

    return call


def _set_data(self: Any, data: Any, slice_shape: bool = False, *, native: Callable[..., object]) -> object:
    if self.has_init and _MEMORY.storage_key(self):
        _fill(self)
    if self.has_init and isinstance(data, Tensor) and data.shape == self.shape:
        if data.has_init:  # MindSpore would drop one of another dtype
            _defer(self, _shared_initializer(data) if isinstance(data, Parameter) else data.init)
            return self
        if data.nbytes > SMALL:
            _defer(self, Drawn(set_aside(np.ravel(data.asnumpy()))))
            return self
    return native(self, data, slice_shape)


def _shared_initializer(parameter: Parameter) -> Initializer:
    init = initializer_of(parameter)
    _defer(parameter, init := init if isinstance(init, _Repeated) else _Repeated(init))
    return init


def _deep_copy(self: Parameter, memo: object, *, native: Callable[..., object]) -> object:
    if self.has_init:
        _shared_initializer(self)
    return native(self, memo)


def _run_op(op: object, name: str, args: Any) -> object:
    """The older primitives, such as Assign, would run on a temporary tensor of zeros."""
    for value in args:
        _fill(value)
    return private.run_op(op, name, args)


@contextlib.contextmanager
def _watching() -> Iterator[None]:
    users = [name for name in dir(Tensor) if name in _OPERATORS or (name.endswith("_") and not name.startswith("_"))]
    members: dict[str, object] = {
        name: _filled_first(getattr(Tensor, name)) for name in users if callable(getattr(Tensor, name))
    }
    for name, function in ("set_data", _set_data), ("__deepcopy__", _deep_copy):
        members[name] = functools.partialmethod(function, native=getattr(Parameter, name))
    own = {name: vars(Parameter)[name] for name in members if name in vars(Parameter)}
    for name, member in members.items():
        setattr(Parameter, name, member)
    private.set_op_runner(_run_op)
    try:
        yield
    finally:
        private.set_op_runner(private.run_op)
        for name in members:
            setattr(Parameter, name, own[name]) if name in own else delattr(Parameter, name)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    is_on = not getattr(Parameter, "init_param", True)  # leaving a second `no_init_parameters` would end the first
    try:
        with contextlib.nullcontext() if is_on else no_init_parameters(), _watching():
            yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _NO_VALUES):
            raise
        raise RuntimeError(
            "A constructor computes with a Parameter that has no values yet under init_empty_weights(). Call its "
            "init_data() first, or give it values with set_data."
        ) from error
