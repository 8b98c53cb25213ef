"""Any saved-tensor hook turns off the framework's check against in-place changes, so the backends redo it."""

from __future__ import annotations

from hyper_parallel.platform.api import Shape


def changed_in_place(shape: Shape) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: a tensor of "
        f"shape {tuple(shape)}. Use the out-of-place form of that operation."
    )
