"""Records the ops that reach deferred parameters, by what each op's schema says that it writes and returns."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.platform.common.set_aside import set_aside
from hyper_parallel.platform.torch import private, recipes
from hyper_parallel.platform.torch.recipes import tensors_in

_aten = torch.ops.aten
_ALLOCATORS = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
_CPU, _META = torch.device("cpu"), torch.device("meta")
_LARGE_STACK, _HUGE = 1 << 22, 1 << 30  # elements

_unwritten: weakref.WeakSet[Any] = weakref.WeakSet()  # real storages
_successors: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # on meta, of real storages


class _State(threading.local):
    is_recording = is_deferring = False


state = _State()


class _Recorder(private.DispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import it

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        with private.disable_subclasses():
            if torch.is_inference_mode_enabled():  # there `to` and `reshape` come whole, and may or may not copy
                with self:
                    if (result := op.decompose(*args, **kwargs or {})) is not NotImplemented:
                        return result
            return _dispatch(op, args, kwargs or {})


@contextlib.contextmanager
def recording() -> Iterator[None]:
    was_on, state.is_recording = state.is_recording, True
    try:
        with contextlib.nullcontext() if was_on else _Recorder():
            yield
    finally:
        state.is_recording = was_on


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    with private.disable_dispatch_modes(), private.disable_subclasses():
        yield


def is_in_constructor() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and not (frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module)):
        frame = frame.f_back
    return frame is not None


def is_building() -> bool:
    return state.is_deferring or is_in_constructor()


def on_meta(tensor: Tensor, *, follows: bool = False) -> Tensor:
    """A tensor on meta that has the values of a real one. If it `follows`, it also gets later writes to that."""
    if tensor.is_meta:
        return tensor
    real, blank = tensor.untyped_storage(), torch.empty(0, dtype=tensor.dtype, device=_META)
    if real in _successors:
        return blank.set_(_successors[real], tensor.storage_offset(), tensor.shape, tensor.stride())
    if not (follows and real.nbytes() == tensor.nbytes):
        tensor, follows = tensor.contiguous(), False
    flat = blank.new_empty(tensor.numel())
    if real in _unwritten:
        recipes.begin(flat)
    else:
        recipes.record(_kept(tensor.detach().as_strided(flat.shape, (1,))), ((), {}), made=[flat])
    if follows:
        _successors[real] = flat.untyped_storage()
    return flat.as_strided(tensor.shape, tensor.stride())


def _kept(flat: Tensor) -> Callable[[], Tensor]:
    dtype, bits = flat.dtype, getattr(torch, f"int{8 * min(flat.itemsize, 8)}")  # numpy lacks some floats
    read = set_aside(flat.cpu().view(bits).numpy())
    return lambda: torch.from_numpy(read()).view(dtype)


def values_now(tensor: Tensor) -> Tensor:
    """For a constructor that goes by them."""
    try:
        return recipes.replay(tensor, _CPU) if tensor.is_meta else tensor
    except ValueError as error:
        raise RuntimeError(
            f"The values of a deferred tensor of shape {tuple(tensor.shape)} are read, but {error}."
        ) from None


def _dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    tensors, written = tensors_in((args, kwargs)), _written(op, args, kwargs)
    if torch.Tag.inplace_view in op.tags or op.is_view or any(t.layout != torch.strided for t in tensors):
        return op(*args, **kwargs)
    if not any(map(recipes.block_of, tensors)):
        return _on_others(op, args, kwargs, written)
    if not all(tensor.is_meta for tensor in written):
        return _now(op, args, kwargs) if is_building() else op(*args, **kwargs)
    if kwargs.get("device") not in (None, _META):
        if op is not private.to_copy or not is_building():
            return _on_others(op, args, kwargs, written)
        kwargs = {**kwargs, "device": _META}  # `materialize` chooses the device
    if not (written or all(tensor.is_meta or not tensor.ndim for tensor in tensors) or is_building()):
        return op(*args, **kwargs)  # a forward, too early
    try:
        return _recorded(op, args, kwargs)
    except RuntimeError:  # such as `item`, or a result whose shape depends on values
        if written or not is_building():
            raise
    return _now(op, args, kwargs)


def _recorded(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    args, kwargs = private.tree_map_only(Tensor, on_meta, (args, kwargs))
    result, written = op(*args, **kwargs), _written(op, args, kwargs)
    made = [] if written else tensors_in(result)
    if op.overloadpacket in _ALLOCATORS:
        recipes.begin(made[0])
    elif made and made[0].untyped_storage() in [tensor.untyped_storage() for tensor in tensors_in(args)]:
        pass  # a view that its schema does not declare
    else:
        recipes.record(op, (args, kwargs), written, made, torch.Tag.nondeterministic_seeded in op.tags)
    return result


def _now(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    args, kwargs = private.tree_map_only(Tensor, values_now, (args, kwargs))
    return _on_others(op, args, kwargs, _written(op, args, kwargs))


def _on_others(op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor]) -> object:
    if state.is_deferring and _makes_a_large_weight(args, kwargs):
        kwargs = {**kwargs, "device": _META}
    # Under `torch.device("meta")` libraries skip their initializers, so a record would be no more than a part.
    if kwargs.get("device") == _META and torch.get_default_device() != _META:
        if not any(tensor.is_meta for tensor in tensors_in(args)):
            return _recorded(op, args, kwargs)
    elif any(tensor.untyped_storage() in _successors for tensor in written):
        _recorded(op, args, kwargs)
    result = op(*args, **kwargs)
    _unwritten.difference_update(tensor.untyped_storage() for tensor in written)
    if op.overloadpacket in _ALLOCATORS and result.layout == torch.strided:
        _unwritten.add(result.untyped_storage())
    return result


def _makes_a_large_weight(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A tensor is known to be a parameter only once it exists, which is too late for a stack of experts."""
    shape = args[0] if args and "device" in kwargs and isinstance(args[0], list | tuple) else ()
    if not (shape and (kwargs.get("dtype") or torch.float32).is_floating_point and not tensors_in(args)):
        return False
    return math.prod(shape) >= (_LARGE_STACK if len(shape) == 3 and min(shape) > 1 else _HUGE) and is_in_constructor()


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    declared = private.schema_of(op).arguments
    given = {**dict(zip((each.name for each in declared), args)), **kwargs}
    return tensors_in([given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])
