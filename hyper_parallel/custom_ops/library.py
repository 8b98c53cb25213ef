"""Opens the C library that csrc/ builds, and declares its functions."""

from __future__ import annotations

import ctypes
from pathlib import Path

from hyper_parallel import native

BUILD_COMMAND = "bash build.sh --custom-ops on --strict on"
ABI_VERSION = 2
INSTALLED = native.path_of("ops")

_REBUILD = f"Run `{BUILD_COMMAND}` in the source tree, and install the wheel from dist/."
# Arguments and result: p is a pointer, i an int64 and f a float.
_SIGNATURES = {
    "matmul_scratch": ("", "i"),
    "matmul": ("pppiipiiiii", ""),
    "linear": ("pppppiii", ""),
    "linear_backward": ("pppppppiii", ""),
    "rms_norm": ("pppiif", ""),
    "rms_norm_backward": ("pppppiif", ""),
    "swiglu": ("pppi", ""),
    "swiglu_backward": ("pppppi", ""),
    "rotary": ("ppppiiiiii", ""),
    "add_rows": ("pppii", ""),
    "cross_entropy": ("ppppiii", "i"),
    "cross_entropy_backward": ("ppppiii", "i"),
    "adamw": ("ppppifffff", ""),
    "attention_scratch": ("p", "i"),
    "attention": ("ppp", ""),
    "attention_backward": ("pppppp", ""),
}


class ExtensionError(ImportError):
    """An extension could not be loaded. The portable ops still work."""


class ExtensionMissingError(ExtensionError):
    """It is not installed."""


class ExtensionLoadError(ExtensionError):
    """It is there, but broken or built for another system."""


class ExtensionVersionError(ExtensionError):
    """It was built for another version of hyper_parallel."""


class Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int64) for name in ("batch", "head", "row")))


class Attention(ctypes.Structure):
    _fields_ = (
        *((name, Heads) for name in ("query", "key", "value")),
        ("mask", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("mask_batch", "mask_head", "mask_row", "mask_column")),
        *((name, ctypes.c_int64) for name in ("batch", "heads", "key_heads", "queries", "keys")),
        *((name, ctypes.c_int64) for name in ("width", "value_width", "causal")),
        ("scale", ctypes.c_float),
    )


class Library:
    """`functions` come from one of `variants`, the instruction sets that this processor runs: the best by default."""

    def __init__(self, path: Path, variant: str | None = None) -> None:
        try:
            native.check_complete(path)
            handle = ctypes.CDLL(str(path.resolve()))
        except FileNotFoundError as error:
            raise ExtensionMissingError(f"The custom ops are not built: there is no {path}. {_REBUILD}") from error
        except OSError as error:
            raise ExtensionLoadError(f"The custom ops in {path} do not load: {error}. {_REBUILD}") from error
        try:
            self._declare(handle, path, variant)
        except BaseException:
            native.close(handle)
            raise

    def _declare(self, handle: ctypes.CDLL, path: Path, variant: str | None) -> None:
        try:
            if (found := native.declare(handle, "hp_abi_version", "", "i")()) != ABI_VERSION:
                cause = ValueError(f"its interface is version {found}, and this package needs {ABI_VERSION}")
                raise ExtensionVersionError(f"The custom ops in {path} do not fit: {cause}. {_REBUILD}") from cause
            self.variants = ctypes.string_at(native.declare(handle, "hp_variants", "", "p")()).decode().split()
            if variant is not None and variant not in self.variants:
                raise ValueError(f"This processor runs the variants {self.variants}, and not {variant!r}.")
            self.variant = variant or self.variants[0]
            self.functions = {
                name: native.declare(handle, f"hp_{name}_{self.variant}", *types) for name, types in _SIGNATURES.items()
            }
        except AttributeError as error:
            raise ExtensionLoadError(f"{path} lacks one of the custom ops: {error}. {_REBUILD}") from error
