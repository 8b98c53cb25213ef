"""Wraps the few functions through which a tool first meets a model. For a model that is not sharded they do nothing.

The wrappers sit on the tools' classes and not on the model, since a tool may put its own object around that, as PEFT
does. A tool that is imported later gets them then.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hyper_parallel.integrations import private
from hyper_parallel.integrations.sharded import is_sharded, is_split
from hyper_parallel.platform import Module


def adopt(model: Module) -> None:
    """Make the tools ready for a sharded model, whether or not they are imported yet. `fully_shard` calls it."""
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        _install()


def mix_in(instance: object, sharded: type) -> None:
    """Put `sharded` between a tool's own class, which is its last base, and any subclass that `instance` is of."""
    own: type = type(instance)
    instance.__class__ = _mixed(own, sharded)


@functools.cache
def _mixed(own: type, sharded: type) -> type:
    return sharded if issubclass(sharded, own) else type(own.__name__, (own, sharded), {"__module__": own.__module__})


@functools.cache
def _install() -> None:
    waiting = {name for name in private.WRAPPED if sys.modules.get(name) is None}
    for name in private.WRAPPED.keys() - waiting:
        _patch(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(waiting))


class _AfterImport:
    """A finder that lets the others find a module, and patches it once it has run."""

    def __init__(self, names: set[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _run(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ in self._names:
            self._names.remove(module.__name__)
            _patch(module)


def _patch(module: ModuleType) -> None:
    package = module.__name__.partition(".")[0]
    for path, ours in private.WRAPPED[module.__name__].items():
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if (original := getattr(owner, name, None)) is None:
            continue  # `private.require` tells those who need it
        # Other modules of the tool may have imported a function by name.
        siblings = [m for key, m in list(sys.modules.items()) if m and key.partition(".")[0] == package]
        wrapper = _wrapper(original, ours)
        for holder in [owner] if class_name else [m for m in siblings if vars(m).get(name) is original]:
            setattr(holder, name, wrapper)


def _wrapper(original: Callable[..., Any], ours: str) -> Callable[..., Any]:
    module, _, name = ours.partition(".")
    concerns = is_split if module == "late_adapters" else is_sharded

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        held = getattr(args[0], "__dict__", {}).get("model") if args else None  # a trainer's
        if not any(map(concerns, (*args, *kwargs.values(), held))):
            return original(*args, **kwargs)
        return getattr(import_module(f"{__package__}.{module}"), name)(original, *args, **kwargs)

    return wrapper
