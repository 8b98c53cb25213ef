"""Finds what the user has added to a model. The twin cannot show what that does in training, or on other arguments."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from hyper_parallel.core.wrap import Method
from hyper_parallel.models.transformers.layers import inner_model

_LIBRARIES = frozenset({"hyper_parallel", "transformers", "peft", "trl", "accelerate", "torch"})


def _is_users(function: object) -> bool:
    function = getattr(function, "func", function)
    return str(getattr(function, "__module__", None)).partition(".")[0] not in _LIBRARIES


def has_hooks(module: nn.Module) -> bool:
    return any(map(_is_users, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))


def is_wrapped(root: nn.Module) -> bool:
    """In a module of the user's own."""
    return root is not inner_model(root) and _is_users(type(root))


def makes_own_loss(root: nn.Module) -> bool:
    """Whether code of the user's lies between the head and the loss that a call returns."""
    model = inner_model(root)
    ends = [module for module in (root, model, model.get_output_embeddings()) if module is not None]
    functions = (*(module.forward for module in ends), vars(model).get("_loss_function", nn.Module))
    return is_wrapped(root) or any(map(has_hooks, ends)) or any(map(_is_users, functions))


@contextlib.contextmanager
def without_hooks(modules: Iterable[nn.Module], table: str) -> Iterator[None]:
    """Those of the libraries stay."""
    with contextlib.ExitStack() as stack:
        for state in (vars(module) for module in modules if has_hooks(module)):
            stack.callback(state.update, {table: (hooks := state[table])})
            state[table] = type(hooks)((key, hook) for key, hook in hooks.items() if not _is_users(hook))
        yield


class HookWatch:
    """Goes around a call. A hook may well be right on a rank's part, as one that adds a vector is, so it only warns."""

    def __init__(self, parts: Mapping[str, str]) -> None:
        """What the modules of these names see only a part of."""
        self._parts, self._calls = parts, 0

    def __call__(self, root: nn.Module, call: Method, /, *args: Any, **kwargs: Any) -> object:
        self._calls += 1
        if self._parts and not self._calls & (self._calls - 1):  # in calls 1, 2, 4, 8 and so on
            modules = inner_model(root).named_modules()
            if name := next((name for name, module in modules if name in self._parts and has_hooks(module)), None):
                warnings.warn(
                    f"Your hook on '{name}' sees only this rank's {self._parts[name]}. If it needs all of them, as a "
                    "norm or a mean over them does, its result is wrong. Hook a module further out then.",
                    stacklevel=2,
                )
                self._parts = {}
        return call(*args, **kwargs)
