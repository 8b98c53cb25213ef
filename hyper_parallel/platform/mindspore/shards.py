"""The class of an intercepted tensor: a shard, or a copy or view of one.

It overrides every public method. The functions of `ops` and `mint` come to `__fallback__`.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, ClassVar

import numpy as np
from mindspore import Parameter, Tensor
from mindspore.common.initializer import initializer

from hyper_parallel.platform.api.guards import Caller, Layouts
from hyper_parallel.platform.common.backend import MARK, Total
from hyper_parallel.platform.common.intercepted import Callers, Intercepted, stack
from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory

_MEMORY = MindSporeMemory()
_CALLERS = Callers(
    {
        **dict.fromkeys(("mindspore.ops", "mindspore.mint", "mindspore.common.tensor", "mindspore.graph.api")),
        "multiprocessing.": Caller.AWARE,
        private.SERIALIZATION: Caller.INITIALIZER,
        **dict.fromkeys(("mindspore.nn.layer", "mindspore.nn.loss", "mindspore.numpy"), Caller.USER),
        "mindspore.": Caller.AWARE,
    }
)
_PROPERTIES = ("data", "T", "mT", "H", "mH", "shape", "size", "ndim", "nbytes", "strides")
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
_PROTOCOLS = "getitem setitem iter contains array bool int float index round len"
_SPECIAL = [
    *(f"__{form}{name}__" for name in _OPERATORS.split() for form in ("", "r", "i")),
    *(f"__{name}__" for name in _PROTOCOLS.split()),
]


class Unguarded(threading.local):
    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


unguarded = Unguarded()


class Shard:
    layouts: ClassVar[Layouts[Tensor]]


_own_classes: dict[type, type] = {}


def intercept(tensor: Tensor, is_on: bool) -> None:
    own = _own_classes.get(type(tensor), type(tensor))
    tensor.__class__ = _shard_class(own) if is_on else own


@functools.cache
def _shard_class(base: Any) -> type:
    """MindSpore makes the classes of parameters at run time, so ours has to be made then too."""
    names = [name for name in dir(base) if not name.startswith("_") or name in _SPECIAL]
    methods = [name for name in names if _is_method(inspect.getattr_static(base, name))]
    members: dict[str, object] = {name: _method(name, getattr(base, name)) for name in methods}
    for name in _PROPERTIES:
        own = inspect.getattr_static(base, name)
        members[name] = property(_method(name, own.__get__), _method(f"{name}_", own.__set__))
    members["__fallback__"] = property(_fallback)
    members["__copy__"] = _method("__copy__", _copy)
    members["__deepcopy__"] = _method("__deepcopy__", _copy)
    members["__reduce_ex__"] = _reduce
    members.update(__repr__=_method("_repr", base.__repr__), __str__=_method("_str", base.__str__))
    if issubclass(base, Parameter):
        members["set_data"] = _guarded_set_data
        members["cache_enable"] = property(_method("_cache_enable", base.cache_enable.fget), base.cache_enable.fset)
    else:
        members["__new__"] = _new
    kind: type = type(base)(base.__name__, (base, Shard), members)
    _own_classes[kind] = base
    return kind


def _is_method(member: object) -> bool:
    return callable(member) and not isinstance(member, (staticmethod, type)) and not inspect.isbuiltin(member)


def _method(name: str, function: Callable[..., object]) -> Callable[..., Any]:
    def method(self: Tensor, /, *args: object, **kwargs: object) -> object:
        if unguarded.depth:
            return function(self, *args, **kwargs)
        return _dispatch(name, function, (self, *args), kwargs, sys._getframe(1))

    method.__name__, method.__doc__ = name, function.__doc__
    return method


def _dispatch(
    name: str, function: Callable[..., object], args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType | None
) -> object:
    caller = Caller.USER if name == "clone" else _CALLERS.at(frame)  # an optimizer's state is a shard too
    with unguarded:
        if (
            caller is Caller.INITIALIZER
            and holds_a_part(args)
            and any(f.f_code.co_name == "save_checkpoint" for f in stack(frame))
        ):
            raise saving_error()
        return Shard.layouts.dispatch(Intercepted(name, function, args, kwargs, frame, caller, _outer_function(frame)))


def _outer_function(frame: FrameType | None) -> str | None:
    passing = list(itertools.takewhile(lambda each: _CALLERS[each.f_globals.get("__name__", "")] is None, stack(frame)))
    name = passing[-1].f_code.co_name if passing else "_"
    return None if name.startswith("_") else name.removesuffix("_ext").removesuffix("_op")


def holds_a_part(values: Iterable[object]) -> bool:
    tensors = tree_leaves(list(values), Shard)
    return any(not isinstance(vars(tensor).get(MARK), Total) for tensor in tensors)


def saving_error() -> RuntimeError:
    return RuntimeError(
        "mindspore.save_checkpoint would store this rank's shard as the whole. Use hyper_parallel.save_checkpoint, or "
        "save hyper_parallel.full_state_dict(model)."
    )


def _fallback(self: Tensor) -> Callable[..., object]:
    """MindSpore asks each operand for it. A method of a plain tensor would then fail, so only primitives get it."""
    frame = sys._getframe(1)
    if unguarded.depth or not private.runs_a_primitive(frame):
        if not unguarded.depth and isinstance(vars(self).get(MARK), Total):  # it leaves our sight, as by `item`
            _dispatch("item", lambda _: None, (self,), {}, frame)
        raise AttributeError("__fallback__")
    return lambda function, args=(), kwargs=None: run_primitive(_snake_case(function.name), function, args, kwargs)


def run_primitive(
    name: str,
    function: Callable[..., object],
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    is_direct: bool = False,
) -> object:
    """For a hook that MindSpore has called, through functions of this package. If `is_direct`, as if the user had."""
    if unguarded.depth:
        return function(*args, **kwargs or {})
    frames = itertools.dropwhile(lambda each: each.f_globals.get("__package__") == __package__, stack(sys._getframe()))
    return _dispatch(name, function, tuple(args), kwargs or {}, None if is_direct else next(frames, None))


@functools.cache
def _snake_case(primitive: str) -> str:
    """`InplaceAddsExt` is `add_`."""
    name = re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", primitive).lower()
    name = re.sub(r"(_(ext|scalar|tensor|view|v\d))+$", "", name)
    name = re.sub("(?<=add|sub|mul|div)s$", "", name)
    name = {"equal": "eq", "select": "where"}.get(name, name) if name == primitive.lower() else name
    return f"{name.removeprefix('inplace_')}_" if name.startswith("inplace_") else name


def _guarded_set_data(self: Parameter, data: Any, slice_shape: bool = False) -> object:
    """An initializer that was given the shard's shape is drawn in the whole's."""
    data = Tensor(data, self.dtype) if isinstance(data, (int, float)) else data
    if isinstance(data, Tensor) and data.has_init:
        if (layout := Shard.layouts.of(self)) and data.shape == _MEMORY.shape_of(self):
            data = initializer(data.init, Shard.layouts.shape(layout), data.dtype)
        data = data.init_data()
    return (
        _set_data(self, data)
        if unguarded.depth
        else _dispatch("set_data", _set_data, (self, data), {}, sys._getframe(1))
    )


def _set_data(parameter: Parameter, data: Any) -> Parameter:
    """It keeps the memory, which other ranks may be reading."""
    if isinstance(data, Tensor) and data.shape == _MEMORY.shape_of(parameter) and not parameter.has_init:
        _MEMORY.write(parameter, data)
        return parameter
    return Parameter.set_data(parameter, data)


def _copy(tensor: Tensor, memo: object = None) -> Tensor:
    values = _MEMORY.copy(tensor)
    return Parameter(values, tensor.name, tensor.requires_grad) if isinstance(tensor, Parameter) else values


def _reduce(tensor: Tensor, protocol: object) -> object:
    whole = _dispatch("__reduce_ex__", _MEMORY.to_numpy, (tensor,), {}, sys._getframe(1))
    if isinstance(tensor, Parameter):
        return Parameter, (_MEMORY.host_tensor(np.array(whole)), tensor.name, tensor.requires_grad)
    return Tensor, (whole,)


def _new(cls: type, *args: Any, **kwargs: Any) -> object:
    """`Parameter(x)` derives a class from that of `x`, and leaves the rest to this."""
    if issubclass(cls, Parameter):
        return Parameter.__new__(Parameter, _MEMORY.copy(args[0]))
    return Tensor(*args, **kwargs)
