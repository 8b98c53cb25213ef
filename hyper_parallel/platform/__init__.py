"""Chooses the framework."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import cast

from hyper_parallel.platform.api import (
    Autograd,
    Comm,
    Device,
    Group,
    Guards,
    Memory,
    Module,
    Modules,
    Node,
    Ops,
    Platform,
    SavingNode,
    Shape,
    Tensor,
    TrainingState,
)
from hyper_parallel.transport.world import World

__all__ = [
    "Autograd",
    "Comm",
    "Device",
    "Group",
    "Guards",
    "Memory",
    "Module",
    "Modules",
    "Node",
    "Ops",
    "Platform",
    "SavingNode",
    "Shape",
    "Tensor",
    "TrainingState",
    "get_platform",
]

NAMES = ("torch", "mindspore")
_VARIABLE = "HYPER_PARALLEL_PLATFORM"

_platforms: dict[str, Platform] = {}
_default: Platform | None = None
_roles: dict[int, str] = {}
_start_world: Callable[[], World]
_on_default: list[Callable[[], None]] = []


class _DefaultRole:
    """A role of the default platform. On first use it takes that object's class and state, so a call costs no more."""

    def __init__(self, role: str) -> None:
        _roles[id(self)] = role

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):  # a tool that inspects a module must not load a framework
            raise AttributeError(name)
        role = getattr(get_platform(), _roles[id(self)])
        self.__dict__, self.__class__ = vars(role), type(role)
        return getattr(role, name)


# Shared code imports these.
ops, memory = cast(Ops, _DefaultRole("ops")), cast(Memory, _DefaultRole("memory"))
autograd, modules = cast(Autograd, _DefaultRole("autograd")), cast(Modules, _DefaultRole("modules"))
guards = cast(Guards, _DefaultRole("guards"))


def get_platform(name: str | None = None) -> Platform:
    """The platform of a framework: "torch" or "mindspore".

    Without a name it is the default: the one first asked for by name, else `HYPER_PARALLEL_PLATFORM`, else the
    framework already imported, else the one installed (torch where both are). The default then stays fixed.
    """
    global _default
    if name is None and _default is not None:
        return _default
    platform = _load(_choose() if name is None else _checked(name, "get_platform"))
    if _default is None:
        _default = platform
        for callback in _on_default:
            callback()
    return platform


def platform_for(module: object) -> Platform:
    """The default platform, after checking that `module` is one of its modules."""
    owners = [name for name in NAMES if any(c.__module__.startswith(f"{name}.nn.") for c in type(module).__mro__)]
    undecided = _default is None and not os.environ.get(_VARIABLE)
    platform = get_platform(owners[0] if owners and undecided else None)
    if isinstance(module, platform.modules.base):
        return platform
    if owners:
        raise TypeError(
            f"{type(module).__name__} is a {owners[0]} module, but this process uses {platform.name}. Set "
            f"{_VARIABLE}={owners[0]}, or call get_platform({owners[0]!r}) before anything else."
        )
    raise TypeError(f"Expected a {platform.name} {platform.modules.base.__name__}, not {type(module).__name__}.")


def platform_of(tensor: object) -> Platform:
    """That of a tensor's framework, which need not be the default."""
    if _default is not None and _default.memory.is_tensor(tensor):
        return _default
    loaded = (_load(name) for name in NAMES if f"{__name__}.{name}" in sys.modules)
    return next(platform for platform in loaded if platform.memory.is_tensor(tensor))


def start_world() -> World:
    return _start_world()


def set_world_starter(starter: Callable[[], World]) -> None:
    """Called by the runtime, which lies above this package and knows how to start ranks."""
    global _start_world
    _start_world = starter


def on_default(callback: Callable[[], None]) -> None:
    """Call back once the default platform is chosen. For the custom ops, which lie above this package."""
    _on_default.append(callback)


def _choose() -> str:
    if name := os.environ.get(_VARIABLE):
        return _checked(name, _VARIABLE)
    for name in NAMES:
        if sys.modules.get(name):
            return name
    for name in NAMES:
        if _is_installed(name):
            return name
    raise ImportError("Neither torch nor MindSpore is installed. Install the `torch` or the `mindspore` extra.")


def _checked(name: str, source: str) -> str:
    if name not in NAMES:
        guess = difflib.get_close_matches(str(name).lower(), NAMES, n=1)
        hint = f" Did you mean {guess[0]!r}?" if guess else ""
        raise ValueError(f"{source}: unknown platform {name!r}. Use 'torch' or 'mindspore'.{hint}")
    return name


def _is_installed(name: str) -> bool:
    return bool(sys.modules.get(name)) or (name not in sys.modules and importlib.util.find_spec(name) is not None)


def _load(name: str) -> Platform:
    if name not in _platforms:
        if not _is_installed(name):
            raise ImportError(f"The {name} platform needs {name}, which is not installed. Install the `{name}` extra.")
        # Each backend's `create` is typed with its own tensor, which proves that it conforms.
        platform = cast(Platform, importlib.import_module(f"{__name__}.{name}").create())
        _platforms.setdefault(name, platform)  # threads that race here must all get the same one
    return _platforms[name]
