"""Tensors without memory that note how they are cut, reshaped and joined, so that a conversion can be run on them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hyper_parallel.models.huggingface.views import View
from hyper_parallel.platform import get_platform

_COPIES = ("clone", "to", "float", "detach")  # reading converts the dtype


def on_meta(shape: Sequence[int] = ()) -> Any:
    return get_platform("torch").memory.empty(tuple(shape), "float32", "meta")


def traced(view: View) -> Any:
    tensor = (plain := on_meta(view.shape)).as_subclass(_traced_class())
    tensor.traced_view, tensor.plain = view, plain
    return tensor


def view_of(tensor: Any) -> View:
    if not isinstance(view := getattr(tensor, "traced_view", None), View):
        raise NotImplementedError("it makes new values, and does not only rearrange the stored ones")
    return view


@functools.cache
def _traced_class() -> type:
    def intercept(_: type, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        return _call(func, args, kwargs or {})

    return type("Traced", (type(on_meta()),), {"__torch_function__": classmethod(intercept)})


def _call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    name = getattr(func, "__name__", "")
    if name in ("cat", "concat", "stack"):
        return _joined(name, *args, **kwargs)
    first, *others = args
    if name in _COPIES:
        return first
    if name == "__getitem__" and isinstance(index := others[0], tuple) and isinstance(index[-1], list):
        return _joined("stack", [first[(*index[:-1], at)] for at in index[-1]], len(index) - 1)
    if any(hasattr(each, "traced_view") for each in (*others, *kwargs.values())) or not hasattr(first, "plain"):
        raise NotImplementedError(f"it computes with `{name}`, and does not only rearrange the stored values")
    result = func(first.plain, *others, **kwargs)
    if first.plain._version:
        raise NotImplementedError(f"it overwrites values with `{name}`, and does not only rearrange them")
    if name == "new_zeros":
        return traced(View("zeros", tuple(result.shape)))
    if type(result) in (tuple, list):
        return type(result)(_followed(each, first, name) for each in result)
    return _followed(result, first, name)


def _followed(result: Any, source: Any, name: str) -> object:
    """Whatever the function was, the strides of a view of a contiguous tensor tell what it did."""
    if not isinstance(result, type(source.plain)):
        return result
    view, shape = source.traced_view, tuple(result.shape)
    if not math.prod(shape):
        return traced(View("zeros", shape))
    if result.untyped_storage() is source.plain.untyped_storage():
        if result.is_contiguous() and shape == view.shape:
            return source
        if how := _as_cut(result, source.plain):
            return traced(View("cut", shape, how, (view,)))
        if result.is_contiguous() and math.prod(shape) == math.prod(view.shape):
            return traced(View("reshape", shape, None, (view,)))
    raise NotImplementedError(f"it computes with `{name}`, and does not only rearrange the stored values")


def _as_cut(result: Any, whole: Any) -> tuple[list[int], list[int | None]] | None:
    corner = [int(at) for at in np.unravel_index(result.storage_offset(), whole.shape)]
    free = {stride: dim for dim, stride in enumerate(whole.stride()) if whole.shape[dim] > 1}
    dims = [free.pop(stride, None) if size > 1 else None for size, stride in zip(result.shape, result.stride())]
    room = [1 if dim is None else whole.shape[dim] - corner[dim] for dim in dims]
    return (corner, dims) if all(size <= most for size, most in zip(result.shape, room)) else None


def _joined(name: str, tensors: Sequence[Any], dim: int = 0) -> object:
    views = tuple(view_of(tensor.unsqueeze(dim) if name == "stack" else tensor) for tensor in tensors)
    dim %= len(shape := views[0].shape)
    if len(found := {(view.shape[:dim], view.shape[dim + 1 :]) for view in views}) > 1:
        raise ValueError(f"it joins tensors of {len(found)} shapes that do not fit together")
    return traced(View("cat", (*shape[:dim], sum(view.shape[dim] for view in views), *shape[dim + 1 :]), dim, views))
