"""Finds, loads and unloads extensions: our own, named "cpu" and "multicore", and those of vendors."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

from hyper_parallel.custom_ops import library, multicore
from hyper_parallel.custom_ops.cpu import CpuOps
from hyper_parallel.custom_ops.library import (
    BUILD_COMMAND,
    ExtensionError,
    ExtensionLoadError,
    ExtensionMissingError,
    ExtensionVersionError,
)
from hyper_parallel.custom_ops.registry import Registry, Replacement, overlay
from hyper_parallel.native import SWITCH
from hyper_parallel.platform import get_platform, on_default

OWN, MULTICORE = "cpu", "multicore"
OURS = (OWN, MULTICORE)
ENTRY_POINTS = "hyper_parallel.custom_ops"
API_VERSION = 1
_LIBRARY = "HYPER_PARALLEL_CUSTOM_OPS_LIBRARY"

_lock = threading.RLock()  # a vendor's `register` may load another extension
_extensions: dict[str, dict[str, Replacement]] = {}
_unasked: set[str] = set()  # loaded by default. A call chooses again, by the threads and variables of its time
_declined: set[str | None] = set()  # an `unload` may come before the first use of a framework


def load(
    name: str = OWN, *, path: str | os.PathLike[str] | None = None, ops: Collection[str] | None = None
) -> tuple[str, ...]:
    """Replace portable ops by an extension's kernels, and return the names of those replaced.

    `path` is another build of the "cpu" library. `ops` chooses among the kernels; by default they are all, but
    of "cpu" only those that beat the framework's. Loading again does nothing unless one of the two is given. After an
    `ExtensionError`, what was loaded before is as it was.
    """
    if path is not None and name != OWN:
        raise ValueError(f"`path` is for the {OWN!r} extension. {name!r} is found where it is installed.")
    if isinstance(ops, str):
        raise TypeError(f"`ops` is a list of names, such as [{ops!r}].")
    with _lock:
        platform = get_platform()
        if name in _extensions and name not in _unasked and path is None and ops is None:
            return tuple(_extensions[name])
        registry = Registry(platform)
        if name == OWN:
            CpuOps(platform, library.Library(Path(path or os.environ.get(_LIBRARY) or library.INSTALLED))).add(registry)
        elif name == MULTICORE:
            multicore.MulticoreOps(multicore.open_library()).add(registry)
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
        _declined.add(name)
        for each in list(_extensions):
            if name in (None, each):
                _replace(each, None)


def loaded() -> dict[str, tuple[str, ...]]:
    """The ops that each loaded extension replaces."""
    with _lock:
        return {name: tuple(kernels) for name, kernels in _extensions.items()}


def enable_if_available() -> dict[str, tuple[str, ...]]:
    """Load every installed extension, warn of those that fail, and return `loaded()`.

    With HYPER_PARALLEL_CUSTOM_OPS=off it loads none. With "on", a failure or a missing "cpu" library is an error.
    """
    setting = _setting()
    for name in list(_unasked) if setting == "off" else ():
        unload(name)
    for name in () if setting == "off" else (*OURS, *_vendors()):
        _try_to_load(name, is_required=setting == "on")
    return loaded()


def _load_by_default() -> None:
    """Ours only, and never an error: the script has asked for nothing yet."""
    try:
        setting = _setting()
    except ValueError as error:
        warnings.warn(f"{error} The portable ops are used.", RuntimeWarning, stacklevel=3)
        return
    with _lock:
        for name in OURS:
            if setting != "off" and not _declined & {None, name} and _try_to_load(name, is_required=False):
                _unasked.add(name)


def _setting() -> str:
    setting = os.environ.get(SWITCH) or "auto"
    if setting not in ("auto", "on", "off"):
        raise ValueError(f"{SWITCH} must be auto, on or off, not {setting!r}.")
    return setting


def _try_to_load(name: str, *, is_required: bool) -> bool:
    try:
        load(name)
    except ExtensionError as error:
        is_expected = name not in OURS or (name == OWN and (os.environ.get(_LIBRARY) or _setting() == "on"))
        if is_expected or not isinstance(error, ExtensionMissingError):
            if is_required:
                raise
            warnings.warn(f"{error} The portable ops are used.", RuntimeWarning, stacklevel=3)
        return False
    return True


def _replace(name: str, kernels: dict[str, Replacement] | None) -> None:
    _unasked.discard(name)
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
            f"No installed package offers custom ops named {name!r}; the choices are {[*OURS, *vendors]}. Install the "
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


on_default(_load_by_default)
