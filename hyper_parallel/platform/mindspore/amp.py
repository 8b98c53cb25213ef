"""Mixed precision at level O1. It builds each Cell anew, from a copy of its class's source with casts written in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindspore import nn

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.mindspore import private

_WRAPS = "_hyper_parallel_wraps"


@functools.cache
def install() -> None:
    """The classes that we derive have no source, so they step aside for the rewrite."""

    def rewrite(native: Callable[..., Any], network: Any, *args: object, **kwargs: object) -> object:
        cells = [cell for _, cell in network.cells_and_names()]
        if any(hasattr(getattr(type(cell), private.RUN_WITH_HOOKS), "unwrapped") for cell in cells):
            raise TypeError(
                "amp level O1 builds each Cell anew, and the copy of a sharded Cell would not gather its weights. "
                "Apply it before fully_shard, or use level 'auto' or a MixedPrecisionPolicy."
            )
        for cell in cells:
            _unwrap(cell)
        try:
            network = native(network, *args, **kwargs)
        finally:
            for cell in (*cells, *(cell for _, cell in network.cells_and_names())):
                for wrap in vars(cell).pop(_WRAPS, ()):
                    object.__setattr__(cell, "__class__", wrap(type(cell)))
        return network

    private.wrap(private.AMP_REWRITE, rewrite)


def _unwrap(cell: nn.Cell) -> None:
    while wraps := [method.wrap for method in vars(type(cell)).values() if hasattr(method, "unwrapped")]:
        vars(cell)[_WRAPS] = (*wraps, *vars(cell).get(_WRAPS, ()))  # the copy takes all attributes
        object.__setattr__(cell, "__class__", type(cell).__bases__[0])


def origin_of(cell: Module, layer: Any) -> type | None:
    """If the Cell is one of these layers: its rewritten class, or else `layer`."""
    own: type = type(cell)
    kind = _rewritten(own)
    # The rewrite may import the layer's file a second time, which gives another class with equal code.
    if kind and getattr(kind.__bases__[0].construct, "__code__", None) == layer.construct.__code__:  # type: ignore[attr-defined]
        return kind
    return layer if isinstance(cell, layer) else None


def product_dtype(cell: Module) -> str | None:
    kind: type = type(cell)
    return _cast_of(kind)


@functools.cache
def _cast_of(kind: type) -> str | None:
    rewritten = _rewritten(kind)
    names = vars(rewritten)["construct"].__code__.co_names if rewritten else ()
    return next((dtype for dtype in ("float16", "bfloat16") if dtype in names), None)


@functools.cache
def _rewritten(kind: type) -> type | None:
    for base in kind.__mro__:
        code = getattr(vars(base).get("construct"), "__code__", None)
        if code and Path(code.co_filename).parent.name == private.REWRITTEN_FOLDER:
            return base
    return None
