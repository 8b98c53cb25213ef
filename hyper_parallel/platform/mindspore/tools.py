"""Wraps those of MindSpore's tools that offer no hook. Where no shard is involved, each runs as it is."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import mindspore
from mindspore import Tensor

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.gradient_owners import flat, note_gradients, parameters_of
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.private import wrap
from hyper_parallel.platform.mindspore.shards import Shard, holds_a_part, run_primitive, saving_error

_MEMORY = MindSporeMemory()
_CROSS_ENTROPY = private.find(*private.CROSS_ENTROPIES[0])


def install(refresh: Callable[[Module], None]) -> None:
    def recompute(native: Callable[..., object], self: Any, /, *args: object, **kwargs: object) -> object:
        block = self.wrap_cell.function  # a Cell, or a method of one
        refresh(getattr(block, "__self__", block))
        return native(self, *args, **kwargs)

    wrap(private.GRADIENTS, note_gradients)
    wrap(private.TOTAL_NORM, _total_norm)
    wrap(private.CLIP_BY_GLOBAL_NORM, _clip_by_global_norm)
    wrap(private.CLIP_BY_NORM, _clip_by_norm)
    wrap(private.ALL_FINITE, _all_finite)
    wrap(private.OVERFLOW, _overflow)
    wrap(private.RECOMPUTE, recompute)
    wrap(private.SAVE_DICT, _save_dict)
    wrap(private.APPEND_DICT, _save_dict)
    wrap(private.LOAD_PARAMETER, _load_parameter)
    wrap(private.SET_DATA, _set_data)
    wrap(private.STACK, _stack)
    wrap(private.CROSS_ENTROPY_LOSS, _cross_entropy_loss)
    for place in private.CROSS_ENTROPIES:
        wrap(place, _cross_entropy)


def _total_norm(native: Callable[..., object], grads: Sequence[Tensor], order: float) -> object:
    if not (parameters := parameters_of(grads, "clip_by_norm")):
        return native(grads, order)
    Shard.layouts.warn_of_stages(parameters[1:], "clip_by_norm")
    return Shard.layouts.total_norm(parameters, grads, float(order)).to(grads[0].dtype)


def _clip_by_global_norm(native: Callable[..., object], cell: Any, x: Any) -> object:
    if not (parameters := parameters_of(x, "clip_by_global_norm")):
        return native(cell, x)
    Shard.layouts.warn_of_stages(parameters, "clip_by_global_norm")
    factor = (cell.clip_norm / Shard.layouts.total_norm(parameters, flat(x), 2.0)).clamp(max=1.0)
    clipped = [(grad * factor).to(grad.dtype) for grad in flat(x)]
    return clipped[0] if isinstance(x, Tensor) else clipped if isinstance(x, list) else tuple(clipped)


def _clip_by_norm(native: Callable[..., Tensor], cell: object, x: Tensor, clip_norm: object) -> Tensor:
    layout = next(map(Shard.layouts.of, parameters_of(x, "ClipByNorm")), None)
    if layout is None:
        return native(cell, x, clip_norm)
    return Shard.layouts.cut(native(cell, Shard.layouts.gather(x, layout), clip_norm), layout, x)


def _all_finite(native: Callable[..., Tensor], grads: object, *args: object) -> Tensor:
    is_finite, parameters = native(grads, *args), parameters_of(grads, "all_finite")
    return _anywhere(1 - is_finite.to(mindspore.float32), parameters) < 1 if parameters else is_finite


def _overflow(native: Callable[..., Tensor], cell: Any, status: object, compute_output: object) -> Tensor:
    overflow, parameters = native(cell, status, compute_output), list(filter(Shard.layouts.is_spread, cell.weights))
    return _anywhere(overflow.to(mindspore.float32), parameters) > 0 if parameters else overflow


def _anywhere(flag: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    return Shard.layouts.any(flag.reshape((1,)), parameters).reshape(flag.shape)


def _save_dict(native: Callable[..., object], state: object, *args: object) -> object:
    values = state.values() if isinstance(state, dict) else ()
    # It would skip a DTensor without a word.
    if holds_a_part(values) or any(hasattr(type(value), "full_tensor") for value in values):
        raise saving_error()
    return native(state, *args)


def _load_parameter(native: Callable[..., object], parameter: Tensor, new: Any, *args: object) -> object:
    """A file of this rank's own rows loads as well as a whole."""
    layout = Shard.layouts.of(parameter) if isinstance(parameter, Shard) else None
    if layout and Shard.layouts.shape(layout) != _MEMORY.shape_of(new) == _MEMORY.shape_of(parameter):
        return run_primitive("assign", lambda *pair: native(*pair, *args), (parameter, new), is_direct=True)
    return native(parameter, new, *args)


def _set_data(native: Callable[..., object], parameter: Tensor, data: object, slice_shape: bool = False) -> object:
    """A whole parameter would shrink to this rank's rows."""
    layout = Shard.layouts.of(data) if isinstance(data, Shard) and isinstance(data, Tensor) else None
    if layout and Shard.layouts.shape(layout) == _MEMORY.shape_of(parameter):
        data = run_primitive("gather", lambda whole: Tensor(_MEMORY.to_numpy(whole)), (data,), is_direct=True)
    return native(parameter, data, slice_shape)


def _stack(native: Callable[..., object], primitive: object, tensors: object) -> object:
    """The one primitive that does not ask its operands for a fallback."""
    if isinstance(tensors, (list, tuple)) and any(isinstance(tensor, Shard) for tensor in tensors):
        return run_primitive("stack", functools.partial(native, primitive), (tensors,))
    return native(primitive, tensors)


def _cross_entropy(native: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """A DTensor of logits answers as it does to torch's function."""
    logits: Any = args[0] if args else kwargs.get("input")
    if not hasattr(type(logits), "__torch_function__"):
        return native(*args, **kwargs)
    named = inspect.signature(native).bind(*args, **kwargs).arguments
    return logits.__torch_function__(_CROSS_ENTROPY, (), (named.pop("input"),), named)


def _cross_entropy_loss(native: Callable[..., object], cell: Any, logits: object, labels: object) -> object:
    if not hasattr(type(logits), "__torch_function__"):
        return native(cell, logits, labels)
    options = cell.weight, cell.ignore_index, cell.reduction, cell.label_smoothing
    return _cross_entropy(_CROSS_ENTROPY, logits, labels, *options)
