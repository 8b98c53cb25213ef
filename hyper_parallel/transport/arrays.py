"""Host arrays: dtypes by name, raw views and reductions."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, Literal

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
ReduceOp = Literal["sum", "max", "min"]

DTYPES: dict[str, np.dtype[Any]] = {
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


def array_at(address: int, count: int, dtype: np.dtype[Any]) -> Array:
    """A flat view of raw memory. The caller keeps the memory's owner alive."""
    if count == 0:
        return np.empty(0, dtype)
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)


def reduce_into(out: Array, parts: Sequence[Array], op: ReduceOp, scale: float = 1.0) -> None:
    """``out = scale * op(parts)`` for two or more flat arrays, in their order. 16-bit floats are reduced in float32."""
    combine, widen = _UFUNCS[op], out.dtype in _HALVES
    with np.errstate(all="ignore"):  # overflow is data here: loss scaling looks for it
        for start in range(0, out.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            total = parts[0][block].astype(np.float32) if widen else out[block]
            combine(total if widen else parts[0][block], parts[1][block], out=total)
            for part in parts[2:]:
                combine(total, part[block], out=total)
            if scale != 1.0:
                total *= scale
            if widen:
                out[block] = total
