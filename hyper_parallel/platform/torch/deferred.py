"""A parameter on meta that remembers what is written to it, until it gets memory."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.platform.torch import private, recipes, recorder

_WHOLE = "_hyper_parallel_deferred_whole"  # of a shard: the tensor on meta that it was cut from
_SET_DATA = vars(private.TensorBase)["data"].__set__
_INDEXING_AND_UPDATES = ("__getitem__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
_READERS = (Tensor.numpy, Tensor.tolist, Tensor.__array__)


class Deferred(Tensor):
    """Also the class of its views, and of what is computed from it.

    A constructor is told that it lies where an eager build would have put it. It would otherwise skip its
    initializer, or move the weights that it has just initialised to meta, as PEFT does.
    """

    plain_class: type = Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        with private.disable_subclasses():
            if func == _SET_DATA and args[0].is_meta != args[1].is_meta:
                with recorder.unrecorded():
                    args = args[0], (recorder.on_meta if args[0].is_meta else recorder.values_now)(args[1])
            elif func in _READERS and recorder.is_building():
                return _read(func, args, kwargs or {})
            with recorder.recording():
                result = func(*args, **kwargs or {})
            for tensor in recipes.tensors_in(result):
                if type(tensor) is Tensor and recipes.block_of(tensor):
                    tensor.__class__ = Deferred
        return result

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        with private.disable_subclasses():
            own: torch.device = super().device
        return torch.get_default_device() if own.type == "meta" and _is_constructor(sys._getframe(1)) else own

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        caller = sys._getframe(1)
        with private.disable_subclasses():
            is_meta: bool = super().is_meta
        if is_meta and caller.f_globals is vars(nn.init):
            _record_skipped(self, caller)
        return is_meta and not (recorder.state.is_deferring and _is_constructor(caller))

    def detach(self) -> Tensor:
        alias, caller = super().detach(), sys._getframe(1)
        if caller.f_code is nn.Parameter.__new__.__code__:  # it returns this alias, if that has the same class
            alias.__class__, vars(alias)["plain_class"] = type(self), caller.f_locals["cls"]
        return alias

    def __repr__(self) -> str:  # type: ignore[override]
        with recorder.unrecorded():
            alias = Tensor.detach(self)
            return repr(nn.Parameter(alias, self.requires_grad) if isinstance(self, nn.Parameter) else alias)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        copy = self.detach().clone()
        if isinstance(self, nn.Parameter):
            copy.__class__ = Tensor
            copy = nn.Parameter(copy)
            copy.__class__ = _deferred_class(self.plain_class)
        memo[id(self)] = copy
        return copy.requires_grad_(self.requires_grad)


@functools.cache
def _deferred_class(plain: type) -> type:
    return type(plain.__name__, (Deferred, plain), {"plain_class": plain, "__module__": plain.__module__})


def _is_constructor(caller: FrameType) -> bool:
    return _package(caller) not in ("torch", "hyper_parallel") and recorder.is_in_constructor()


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _record_skipped(tensor: Tensor, call: FrameType) -> None:
    """`trunc_normal_`, `orthogonal_` and others return at once for a tensor on meta. So the call is one step."""
    code = call.f_code
    arguments = {name: call.f_locals[name] for name in code.co_varnames[: code.co_argcount]}
    with recorder.unrecorded():
        arguments = private.tree_map_only(Tensor, whole_of, arguments)
        recipes.record(call.f_globals[code.co_name], ((), arguments), [tensor], is_random=True)


def _read(func: Any, args: Sequence[Any], kwargs: dict[str, object]) -> object:
    with recorder.unrecorded():
        result = func(recorder.values_now(args[0]), *args[1:], **kwargs)
    if hasattr(result, "setflags"):
        result.setflags(write=False)  # it is a copy, so a write would be lost
    return result


@contextlib.contextmanager
def deferring(swap_contents: Callable[[Tensor, Tensor], None]) -> Iterator[None]:
    def defer(module: nn.Module, name: str, parameter: Tensor) -> None:
        with recorder.unrecorded(), torch.inference_mode(False):
            if not parameter.is_meta:
                swap_contents(parameter, recorder.on_meta(parameter, follows=True))
            if type(parameter) is Deferred:
                stop_recording(parameter)
            if recipes.block_of(parameter) and not isinstance(parameter, Deferred) and _WHOLE not in vars(parameter):
                parameter.__class__ = _deferred_class(type(parameter))

    was_on, recorder.state.is_deferring = recorder.state.is_deferring, True
    try:
        with nn.modules.module.register_module_parameter_registration_hook(defer), recorder.recording():
            yield
    finally:
        recorder.state.is_deferring = was_on


def drawn_later(shape: Sequence[int], dtype: torch.dtype, draw: Callable[[], Tensor]) -> Tensor | None:
    """None unless parameters are being deferred."""
    if not recorder.state.is_deferring:
        return None
    with recorder.unrecorded():
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        recipes.record(draw, ((), {}), made=[tensor])
    return tensor


def stop_recording(parameter: Tensor) -> None:
    if isinstance(parameter, Deferred):
        parameter.__class__ = vars(parameter).pop("plain_class", parameter.plain_class)


def before_cut(parameter: Tensor) -> None:
    stop_recording(parameter)
    with recorder.unrecorded():
        if parameter.is_meta and _WHOLE not in vars(parameter):
            vars(parameter)[_WHOLE] = parameter.detach()


def before_filling(parameter: Tensor) -> None:
    stop_recording(parameter)
    if block := recipes.block_of(vars(parameter).pop(_WHOLE, parameter)):
        block.is_replaced = not block.is_replayed


def whole_of(parameter: Tensor) -> Tensor:
    """The tensor on meta whose record gives a deferred parameter, or the whole of a deferred shard, its values."""
    whole: Tensor = vars(parameter).get(_WHOLE, parameter)
    return whole


def on_whole(func: Any, args: Sequence[Any], kwargs: dict[str, Any], caller: FrameType) -> object:
    """Records a write to a deferred shard, or gives a view of its whole to write to. Else it returns NotImplemented."""
    target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
    whole = getattr(target, "__dict__", {}).get(_WHOLE)
    if whole is None or recipes.block_of(whole) is None or _package(caller) == "hyper_parallel":
        return NotImplemented
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    if name == "is_meta" and caller.f_globals is vars(nn.init):
        _record_skipped(whole, caller)
    if not ("out" in kwargs or _writes_or_views(name) or (func == _SET_DATA and args[1].shape == whole.shape)):
        return NotImplemented
    args, kwargs = private.tree_map_only(Tensor, whole_of, (args, kwargs))
    result = Deferred.__torch_function__(func, (), args, kwargs)
    return target if result is whole else result


def _writes_or_views(name: str) -> bool:
    if name.startswith("__"):
        return name in _INDEXING_AND_UPDATES
    if name.endswith("_"):
        return name not in ("requires_grad_", "detach_", "share_memory_")
    op = getattr(torch.ops.aten, name, None)
    is_view = op is not None and name != "to" and any(getattr(op, kind).is_view for kind in op.overloads())
    return is_view or name in ("data", "T")


def initial_value(parameter: Tensor, device: str, among: Sequence[Tensor]) -> Tensor | None:
    with recorder.unrecorded():
        whole = whole_of(parameter)
        if (block := recipes.block_of(whole)) is None:
            return None
        block.is_replayed = True
        if recipes.view_of(whole).step is None:
            return None
        if recipes.is_unordered(whole):
            recipes.keep_order(filter(recipes.block_of, map(whole_of, among)))
        values = recipes.replay(whole, torch.device(device))
        return None if values.is_floating_point() and values.numel() and values.max().isnan() else values
