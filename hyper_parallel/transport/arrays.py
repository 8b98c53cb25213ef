"""Host arrays: dtypes by name, raw views and reductions."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, Literal

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
DType = np.dtype[Any]
ReduceOp = Literal["sum", "max", "min"]

DTYPES: dict[str, DType] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    for name in (
        *("float64", "float32", "float16", "bfloat16", "complex64", "complex128"),
        *("int64", "int32", "int16", "int8", "uint8", "bool"),
    )
}
HALF_DTYPES = ("float16", "bfloat16")
FLOAT_DTYPES = ("float64", "float32", *HALF_DTYPES)

_HALVES = frozenset(DTYPES[name] for name in HALF_DTYPES)
_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_BLOCK = 1 << 16  # elements reduced at a time, so that the later passes hit the cache
# Before numpy 2, `errstate` takes longer than a small reduction. These are what it calls.
_error_state = (vars(np)["geterrobj"], vars(np)["seterrobj"]) if "seterrobj" in vars(np) else None


def array_at(address: int, count: int, dtype: DType) -> Array:
    """A flat view of raw memory. The caller keeps the memory's owner alive."""
    if count == 0:
        return np.empty(0, dtype)
    memory: Any = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, dtype)


def reduce_into(out: Array, parts: Sequence[Array], op: ReduceOp, scale: float = 1.0) -> None:
    """``out = scale * op(parts)`` for two or more flat arrays, in their order. 16-bit floats are reduced in float32.

    `out` may be one of the first two parts.
    """
    reduce = _reduce_block if out.size <= _BLOCK else _reduce_by_blocks
    # Overflow is data here, and no cause for a warning: loss scaling looks for it.
    if _error_state is None:
        with np.errstate(all="ignore"):
            return reduce(out, parts, _UFUNCS[op], scale)
    get, put = _error_state
    before = get()
    put([before[0], 0, None])
    try:
        reduce(out, parts, _UFUNCS[op], scale)
    finally:
        put(before)


def _reduce_by_blocks(out: Array, parts: Sequence[Array], combine: np.ufunc, scale: float) -> None:
    for start in range(0, out.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        _reduce_block(out[block], [part[block] for part in parts], combine, scale)


def _reduce_block(out: Array, parts: Sequence[Array], combine: np.ufunc, scale: float) -> None:
    if out.dtype in _HALVES:
        total = parts[0].astype(np.float32)
        combine(total, parts[1], total)
    else:
        total = combine(parts[0], parts[1], out)
    for part in parts[2:]:
        combine(total, part, total)
    if scale != 1.0:
        total *= scale
    if total is not out:
        out[:] = total
