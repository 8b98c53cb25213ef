"""Moves values between a whole tensor and the padded part that a rank stores."""

from __future__ import annotations

import math

from hyper_parallel.dtensor.layout import Layout
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Shape, Tensor

_LARGE = 1 << 15


def from_first_rank(whole: Tensor, layout: Layout, doing: str) -> Tensor:
    """The values that the first of the layout's ranks has passed in."""
    memory = get_platform().memory
    for split in layout.splits:
        group = split.mesh.get_group()
        if group.size > 1 and all(whole.shape):
            is_there = memory.device_of(whole) == group.device_type
            whole = memory.contiguous(whole) if is_there else memory.copy(whole, group.device_type)
            (whole,) = group.broadcast([whole], 0, doing)()
            if math.prod(whole.shape) >= _LARGE:
                group.barrier(doing)  # or the sender runs ahead, and buffers a copy of the whole model
    return whole


def padded(part: Tensor, shape: Shape, device: str) -> Tensor:
    """A new tensor that starts with the values of `part`, and ends in zeros."""
    memory = get_platform().memory
    stored = memory.zeros(shape, memory.dtype_name(part), device)
    if all(part.shape):
        memory.write(stored, part)
    return stored


def padded_part(whole: Tensor, layout: Layout, like: Tensor) -> Tensor:
    """This rank's part of a whole, stored as `like` is."""
    memory = get_platform().memory
    return padded(layout.cut(whole), memory.shape_of(like), memory.device_of(like))
