"""Opens the C libraries that an install builds from csrc/. None of them links to Python or to a framework."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

SWITCH = "HYPER_PARALLEL_CUSTOM_OPS"
FOLDER = Path(__file__).with_name("custom_ops")
HOW_TO_BUILD = "Install gcc or clang, and repeat the `pip install` with --force-reinstall --no-deps --no-cache-dir."

_TYPES: dict[str, Any] = {
    "p": ctypes.c_void_p,
    "i": ctypes.c_int64,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
    "": None,
}


def is_switched_off() -> bool:
    return os.environ.get(SWITCH) == "off"


def path_of(component: str) -> Path:
    return FOLDER / f"libhyper_parallel_{component}.so"


def open_component(component: str, version: int, signatures: Mapping[str, tuple[str | None, str]]) -> dict[str, Any]:
    """The functions `hp_<component>_<name>`. Raises FileNotFoundError if it is not built, else OSError."""
    path = path_of(component)
    check_complete(path)
    handle = ctypes.CDLL(str(path))
    try:
        if (found := declare(handle, f"hp_{component}_version", "", "i")()) != version:
            raise AttributeError(f"its interface is version {found}, and this package needs {version}")
        return {name: declare(handle, f"hp_{component}_{name}", *types) for name, types in signatures.items()}
    except AttributeError as error:
        close(handle)
        raise OSError(str(error)) from error


def declare(handle: ctypes.CDLL, name: str, arguments: str | None, result: str) -> Any:
    """In `arguments` and `result`, p is a pointer, i an int64, f a float and d a double.

    Without `arguments` a call is quicker, and must pass only bytes, ctypes arrays and None, all as pointers.
    """
    function = handle[name]
    function.restype = _TYPES[result]
    if arguments is not None:
        function.argtypes = [_TYPES[code] for code in arguments]
    return function


def close(handle: ctypes.CDLL) -> None:
    """Otherwise a library that is rebuilt at its path would never be read."""
    declare(ctypes.CDLL(None), "dlclose", "p", "")(handle._handle)


def check_complete(path: Path) -> None:
    """The system's loader maps a truncated library without a word, and the process then dies of SIGBUS."""
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) == 64 and header.startswith(b"\x7fELF\x02\x01"):
        sections_at, entry_size, entries = struct.unpack_from("<Q10xHH", header, 40)
        if path.stat().st_size < sections_at + entry_size * entries:
            raise OSError("the file is truncated")
