"""Lays the kernels of loaded extensions over `platform.ops`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hyper_parallel.platform import Platform

Replacement = Callable[..., Any]


class Registry:
    """What an extension's `register` fills in. Nothing takes effect unless `register` returns."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.kernels: dict[str, Replacement] = {}

    def add(self, op: str, kernel: Replacement) -> None:
        """Replace a member of `platform.ops`. The kernel returns `NotImplemented` for calls that it leaves alone."""
        if not isinstance(op, str) or op.startswith("_") or not callable(getattr(type(self.platform.ops), op, None)):
            raise ValueError(f"{op!r} is not a member of platform.ops, so no kernel can replace it.")
        if not callable(kernel):
            raise TypeError(f"The kernel for {op!r} must be callable, not a {type(kernel).__name__}.")
        self.kernels[op] = kernel


def overlay(platform: Platform, op: str, extensions: Iterable[Mapping[str, Replacement]]) -> None:
    """Make `op` try these extensions' kernels, the last first, and then the portable op."""
    kernels = [extension[op] for extension in extensions if op in extension][::-1]
    if not kernels:
        vars(platform.ops).pop(op, None)
        return
    portable = getattr(type(platform.ops), op)

    @functools.wraps(portable)  # MindSpore's compiler reads the source of the original
    def dispatch(ops: object, /, *args: object, **kwargs: object) -> object:
        for kernel in kernels:
            if (result := kernel(*args, **kwargs)) is not NotImplemented:
                return result
        return portable(ops, *args, **kwargs)

    vars(platform.ops)[op] = types.MethodType(dispatch, platform.ops)
