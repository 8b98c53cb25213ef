"""The error for a dtype that we do not know."""

from __future__ import annotations

from hyper_parallel.transport.arrays import DTYPES


def unknown_dtype(value: object, framework: str) -> TypeError:
    return TypeError(f"{value!r} is not a supported dtype. Use one of {', '.join(DTYPES)}, or {framework}'s own.")
