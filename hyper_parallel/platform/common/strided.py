"""numpy's view of a CPU tensor that need not be contiguous."""

from __future__ import annotations

import numpy as np

from hyper_parallel.platform.api import Memory, T
from hyper_parallel.transport.arrays import DTYPES, Array, array_at


def strided_array(memory: Memory[T], tensor: T) -> Array:
    """The tensor has elements, and the caller keeps it alive."""
    shape, strides, dtype = memory.shape_of(tensor), memory.strides(tensor), DTYPES[memory.dtype_name(tensor)]
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    flat = array_at(memory.address(tensor), span, dtype)
    return np.ndarray(shape, dtype, flat.view(np.uint8), strides=[stride * dtype.itemsize for stride in strides])
