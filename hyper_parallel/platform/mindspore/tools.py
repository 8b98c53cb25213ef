"""Wraps those of MindSpore's tools that offer no hook. Where no shard is involved, each runs as it is.

Its gradients are plain tensors that nothing stores. A tool knows whose they are if it gets the very tensors that were
returned, or tensors of the same shapes in the same order, as after scaling or adding them.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import mindspore
from mindspore import Tensor

from hyper_parallel.platform.api import Module, Shape
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.private import wrap
from hyper_parallel.platform.mindspore.shards import Shard, run_primitive, saving_error

_MEMORY = MindSporeMemory()
_OWNER = "_hyper_parallel_gradient_of"
_MOST_LISTS = 16
_lists: dict[tuple[Shape, ...], list[weakref.ref[Tensor]]] = {}  # of parameters, by their shapes; the latest is last


def install(refresh: Callable[[Module], None]) -> None:
    def recompute(native: Callable[..., object], self: Any, /, *args: object, **kwargs: object) -> object:
        block = self.wrap_cell.function  # a Cell, or a method of one
        refresh(getattr(block, "__self__", block))
        return native(self, *args, **kwargs)

    wrap(private.GRADIENTS, _gradients)
    wrap(private.TOTAL_NORM, _total_norm)
    wrap(private.CLIP_BY_GLOBAL_NORM, _clip_by_global_norm)
    wrap(private.CLIP_BY_NORM, _clip_by_norm)
    wrap(private.ALL_FINITE, _all_finite)
    wrap(private.RECOMPUTE, recompute)
    wrap(private.SAVE_DICT, _save_dict)
    wrap(private.STACK, _stack)


def expect_gradients(parameters: Sequence[Tensor]) -> None:
    shapes = tuple(map(_MEMORY.shape_of, parameters))
    _lists.pop(shapes, None)
    if any(map(Shard.layouts.is_spread, parameters)):
        _lists[shapes] = list(map(weakref.ref, parameters))
        if len(_lists) > _MOST_LISTS:
            del _lists[next(iter(_lists))]


def _gradients(native: Callable[..., Any], function: object, op: object, weights: Any, *args: object) -> object:
    result = native(function, op, weights, *args)
    parameters = _flat(weights)
    expect_gradients(parameters)
    for parameter, grad in zip(parameters[::-1], _flat(result)[::-1]):  # those of the inputs come first
        vars(grad)[_OWNER] = _Owner(parameter)
    return result


class _Owner(weakref.ref[Tensor]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def _flat(value: object) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in _flat(item)]
    return [value] if isinstance(value, Tensor) else []


def parameters_of(grads: object, tool: str) -> list[Tensor]:
    """Empty unless some of them are the gradients of parameters that other ranks have a share in."""
    tensors = _flat(grads)
    shapes = tuple(map(_MEMORY.shape_of, tensors))
    known = [vars(grad).get(_OWNER) for grad in tensors]
    found = [owner() if owner else None for owner in (known if all(known) else _lists.get(shapes, ()))]
    parameters = [parameter for parameter in found if parameter is not None]
    if len(parameters) == len(tensors):
        return parameters if any(map(Shard.layouts.is_spread, parameters)) else []
    if any({*shapes} <= {*listed} and owners[0]() is not None for listed, owners in _lists.items()):
        warnings.warn(
            f"{tool} cannot tell whether these are gradients of shards, and answers for this rank alone. Give it all "
            "gradients in their order, or use hyper_parallel.clip_grad_norm_ and hyper_parallel.all_finite.",
            stacklevel=4,
        )
    return []


def _total_norm(native: Callable[..., object], grads: Sequence[Tensor], order: float) -> object:
    if not (parameters := parameters_of(grads, "clip_by_norm")):
        return native(grads, order)
    return Shard.layouts.total_norm(parameters, grads, float(order)).to(grads[0].dtype)


def _clip_by_global_norm(native: Callable[..., object], cell: Any, grads: Any) -> object:
    if not (parameters := parameters_of(grads, "clip_by_global_norm")):
        return native(cell, grads)
    factor = (cell.clip_norm / Shard.layouts.total_norm(parameters, _flat(grads), 2.0)).clamp(max=1.0)
    clipped = [(grad * factor).to(grad.dtype) for grad in _flat(grads)]
    return clipped[0] if isinstance(grads, Tensor) else type(grads)(clipped)


def _clip_by_norm(native: Callable[..., Tensor], cell: object, grad: Tensor, clip_norm: object) -> Tensor:
    layout = next(map(Shard.layouts.of, parameters_of(grad, "ClipByNorm")), None)
    if layout is None:
        return native(cell, grad, clip_norm)
    return Shard.layouts.cut(native(cell, Shard.layouts.gather(grad, layout), clip_norm), layout, grad)


def _all_finite(native: Callable[..., Tensor], grads: object, *args: object) -> Tensor:
    is_finite = native(grads, *args)
    if not (parameters := parameters_of(grads, "all_finite")):
        return is_finite
    flag = Shard.layouts.any(1 - is_finite.to(mindspore.float32).reshape((1,)), parameters)
    return flag.reshape(()) < 1


def _save_dict(native: Callable[..., object], state: dict[str, object], *args: object) -> object:
    if any(hasattr(type(value), "full_tensor") for value in state.values()):  # it would skip them without a word
        raise saving_error()
    return native(state, *args)


def _stack(native: Callable[..., object], primitive: object, tensors: object) -> object:
    """The one primitive that does not ask its operands for a fallback."""
    if isinstance(tensors, (list, tuple)) and any(isinstance(tensor, Shard) for tensor in tensors):
        return run_primitive("stack", functools.partial(native, primitive), (tensors,))
    return native(primitive, tensors)
