"""Prebuilt kernels that replace members of `platform.ops`. Ours load at the first use of a framework.

Importing this loads none, and nothing here compiles.
"""

from hyper_parallel.custom_ops.library import (
    ExtensionError,
    ExtensionLoadError,
    ExtensionMissingError,
    ExtensionVersionError,
)
from hyper_parallel.custom_ops.loader import enable_if_available, load, loaded, unload
from hyper_parallel.custom_ops.registry import Registry

__all__ = [
    "ExtensionError",
    "ExtensionLoadError",
    "ExtensionMissingError",
    "ExtensionVersionError",
    "Registry",
    "enable_if_available",
    "load",
    "loaded",
    "unload",
]
