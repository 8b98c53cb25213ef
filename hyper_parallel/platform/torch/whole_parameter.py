"""The class that a split parameter has while it is initialised: it acts as the whole tensor.

Otherwise `reset_parameters` would see the wrong fan-in, and every rank would draw the same rows. Each op runs on a
gathered copy, and what it writes there goes back to the shards.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hyper_parallel.platform.api.guards import Layouts
from hyper_parallel.platform.torch import private

_OWN_CLASS, _COPY = "_hyper_parallel_class", "_hyper_parallel_copy"
_OF_THE_SHAPE = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "nbytes"}
_VIEWS = {"data", "T", "mT", "H", "mH", "real"}
_OF_THE_SHARD = {
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad", "get_device"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_inference", "is_pinned", "is_shared", "element_size"),
    *("data_ptr", "untyped_storage", "__hash__", "__repr__", "__format__", "__deepcopy__", "__reduce_ex__", "__dir__"),
}


class _Copy:
    """The gathered values of a parameter. It lives as long as a view of them does."""

    def __init__(self, parameter: Tensor) -> None:
        layouts = WholeParameter.layouts
        self.parameter, self.layout = parameter, layouts.of(parameter)
        if parameter.is_meta:
            self.values = parameter.new_empty(layouts.shape(self.layout))
        else:
            self.values = layouts.gather(parameter.detach(), self.layout)

    def write_back(self) -> None:
        if not self.values.is_meta:
            WholeParameter.layouts.load(self.parameter, self.values, self.layout)


class WholeView(Tensor):
    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        with private.disable_subclasses():
            return _run(func, args, kwargs or {})


class WholeParameter(nn.Parameter):
    layouts: ClassVar[Layouts[Tensor]]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name, access = _describe(func)
        with private.disable_subclasses():
            if args and isinstance(args[0], cls):
                parameter, shape = args[0], cls.layouts.shape(cls.layouts.of(args[0]))
                if name in _OF_THE_SHAPE:
                    return func(torch.empty(shape, dtype=parameter.dtype, device="meta"), *args[1:], **kwargs)
                if (name, access) == ("data", "__set__"):
                    if args[1].shape != shape:
                        raise ValueError(f"A sharded parameter of shape {shape} cannot take data of {args[1].shape}.")
                    _run(Tensor.copy_, (parameter, args[1].detach()), {})
                    return None
                if name in _OF_THE_SHARD or (access and name not in _VIEWS):
                    return func(*args, **kwargs)
            return _run(func, args, kwargs)


def switch(parameter: Tensor, is_on: bool) -> bool:
    was_on = isinstance(parameter, WholeParameter)
    if is_on and not was_on:
        vars(parameter)[_OWN_CLASS], parameter.__class__ = type(parameter), WholeParameter
    elif was_on and not is_on:
        parameter.__class__ = vars(parameter).pop(_OWN_CLASS)
        vars(parameter).pop(_COPY, None)
    return was_on


def _describe(func: Any) -> tuple[str, str | None]:
    """The name of a method or property, and for a property whether it is read or written."""
    name = getattr(func, "__name__", "")
    return (func.__self__.__name__, name) if name in ("__get__", "__set__") else (name, None)


def _run(func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> object:
    copies: dict[_Copy, int] = {}
    originals: dict[int, Tensor] = {}

    def plain(value: Tensor) -> Tensor:
        if not isinstance(value, (WholeParameter, WholeView)):
            return value
        copy = _copy_of(value)
        copies[copy] = private.version(copy.values)
        stand_in = copy.values if isinstance(value, WholeParameter) else value.as_subclass(Tensor)
        originals[id(stand_in)] = value
        return stand_in

    def watched(value: Tensor) -> Tensor:
        if id(value) in originals:
            return originals[id(value)]
        for copy in copies:
            if value.layout == torch.strided and value.untyped_storage() is copy.values.untyped_storage():
                vars(value)[_COPY], value.__class__ = copy, WholeView
        return value

    args, kwargs = private.tree_map_only(Tensor, plain, (args, kwargs))
    # `.data` would get a version counter of its own, and its writes would go unnoticed.
    result = args[0].detach() if _describe(func) == ("data", "__get__") else func(*args, **kwargs)
    for copy, version in copies.items():
        if private.version(copy.values) != version:
            copy.write_back()
    return result if isinstance(result, torch.Size) else private.tree_map_only(Tensor, watched, result)


def _copy_of(tensor: Tensor) -> _Copy:
    known = vars(tensor).get(_COPY)
    copy: _Copy | None = known if isinstance(tensor, WholeView) else known and known()
    if copy is None:
        copy = _Copy(tensor)
        vars(tensor)[_COPY] = weakref.ref(copy)
    return copy
