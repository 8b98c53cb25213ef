"""Finds, loads and unloads extensions: our own, named "cpu", and those of vendors."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

from hyper_parallel.custom_ops import library
from hyper_parallel.custom_ops.cpu import CpuOps
from hyper_parallel.custom_ops.library import (
    BUILD_COMMAND,
    ExtensionError,
    ExtensionLoadError,
    ExtensionMissingError,
    ExtensionVersionError,
)
from hyper_parallel.custom_ops.registry import Registry, Replacement, overlay
from hyper_parallel.platform import get_platform

OWN = "cpu"
ENTRY_POINTS = "hyper_parallel.custom_ops"
API_VERSION = 1
_SWITCH, _LIBRARY = "HYPER_PARALLEL_CUSTOM_OPS", "HYPER_PARALLEL_CUSTOM_OPS_LIBRARY"

_lock = threading.RLock()  # a vendor's `register` may load another extension
_extensions: dict[str, dict[str, Replacement]] = {}


def load(
    name: str = OWN, *, path: str | os.PathLike[str] | None = None, ops: Collection[str] | None = None
) -> tuple[str, ...]:
    """Replace portable ops by an extension's kernels, and return the names of those replaced.

    `path` is another build of our own library. `ops` chooses among the kernels; by default they are all of a vendor's,
    and those of ours that beat the framework's. Loading again does nothing unless one of the two is given. After an
    `ExtensionError`, what was loaded before is as it was.
    """
    if path is not None and name != OWN:
        raise ValueError(f"`path` is for the {OWN!r} extension. {name!r} is found through its entry point.")
    if isinstance(ops, str):
        raise TypeError(f"`ops` is a list of names, such as [{ops!r}].")
    with _lock:
        if name in _extensions and path is None and ops is None:
            return tuple(_extensions[name])
        platform = get_platform()
        registry = Registry(platform)
        if name == OWN:
            CpuOps(platform, library.Library(Path(path or os.environ.get(_LIBRARY) or library.INSTALLED))).add(registry)
        else:
            _register_vendor(name, registry)
        if ops is None:
            ops = platform.ops.slow_on_host if name == OWN else registry.kernels
        if unknown := [op for op in ops if op not in registry.kernels]:
            raise ValueError(f"The {name!r} extension has no kernel for {unknown}. It has {sorted(registry.kernels)}.")
        _replace(name, {op: registry.kernels[op] for op in sorted(ops)})
        return tuple(_extensions[name])


def unload(name: str | None = None) -> None:
    """Go back to the portable ops, for one extension or for all."""
    with _lock:
        for each in list(_extensions):
            if name in (None, each):
                _replace(each, None)


def loaded() -> dict[str, tuple[str, ...]]:
    """The ops that each loaded extension replaces."""
    with _lock:
        return {name: tuple(kernels) for name, kernels in _extensions.items()}


def enable_if_available() -> dict[str, tuple[str, ...]]:
    """Load every installed extension, warn of those that fail, and return `loaded()`.

    With HYPER_PARALLEL_CUSTOM_OPS=off it loads none. With "on", a failure or a missing library of ours is an error.
    """
    setting = os.environ.get(_SWITCH) or "auto"
    if setting not in ("auto", "on", "off"):
        raise ValueError(f"{_SWITCH} must be auto, on or off, not {setting!r}.")
    for name in () if setting == "off" else (OWN, *_vendors()):
        try:
            load(name)
        except ExtensionError as error:
            if setting == "on":
                raise
            if name != OWN or os.environ.get(_LIBRARY) or not isinstance(error, ExtensionMissingError):
                warnings.warn(f"{error} The portable ops are used.", RuntimeWarning, stacklevel=2)
    return loaded()


def _replace(name: str, kernels: dict[str, Replacement] | None) -> None:
    before = _extensions.pop(name, {})
    if kernels is not None:
        _extensions[name] = kernels
    for op in {*before, *(kernels or ())}:
        overlay(get_platform(), op, _extensions.values())


def _vendors() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda e: e.name)}


def _register_vendor(name: str, registry: Registry) -> None:
    vendors = _vendors()
    try:
        entry = vendors[name]
    except KeyError as error:
        raise ExtensionMissingError(
            f"No installed package offers custom ops named {name!r}; the choices are {[OWN, *vendors]}. Install the "
            f"vendor's package, or build {OWN!r} with `{BUILD_COMMAND}`."
        ) from error
    fix = f"Reinstall {entry.dist.name if entry.dist else entry.module}"
    try:
        vendor = entry.load()
        fix = f"Run `{vendor.BUILD_COMMAND}`" if hasattr(vendor, "BUILD_COMMAND") else fix
        if (found := getattr(vendor, "API_VERSION", None)) == API_VERSION:
            vendor.register(registry)
            return
    except Exception as error:
        raise ExtensionLoadError(f"The {name!r} custom ops do not load: {error!r}. {fix}.") from error
    cause = ValueError(f"its API_VERSION is {found}, and this package needs {API_VERSION}")
    raise ExtensionVersionError(f"The {name!r} custom ops do not fit: {cause}. {fix}.") from cause
