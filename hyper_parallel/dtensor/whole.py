"""Puts a whole tensor together from the parts that its layout describes."""

from __future__ import annotations

import math

from hyper_parallel.dtensor.layout import Layout, Split
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor


def gather_whole(stored: Tensor, layout: Layout, doing: str) -> Tensor:
    """A copy of the whole, with no history, from each rank's stored part. All ranks of the layout must call it."""
    memory = get_platform().memory
    part = layout.trim(memory.contiguous(stored))
    if not math.prod(layout.shape):
        return memory.zeros(layout.shape, memory.dtype_name(stored), memory.device_of(stored))
    gathered = False
    for split in reversed(layout.splits):
        if split.dim is not None and split.mesh.size() > 1:
            part, gathered = _join(part, split, split.dim, doing), True
    part = memory.alias(part, layout.shape)
    return part if gathered and memory.device_of(part) == memory.device_of(stored) else _copy_like(part, stored)


def _copy_like(tensor: Tensor, like: Tensor) -> Tensor:
    memory = get_platform().memory
    return memory.copy(tensor, memory.device_of(like))


def _join(part: Tensor, split: Split, dim: int, doing: str) -> Tensor:
    platform = get_platform()
    memory, group = platform.memory, split.mesh.get_group()
    dtype, device = memory.dtype_name(part), group.device_type
    before, after = part.shape[:dim], part.shape[dim + 1 :]
    shape = (*before, split.ranges[-1].stop, *after)
    if not math.prod(shape):
        return memory.zeros(shape, dtype, device)
    row = math.prod(before) * math.prod(after)
    longest = max(map(len, split.ranges)) * row
    piece = memory.zeros((longest,), dtype, device)
    if math.prod(part.shape):
        memory.write(piece, part)
    (flat,) = group.all_gather([piece], [(group.size * longest,)], doing)()
    runs = [
        platform.ops.narrow(flat, 0, index * longest, len(run) * row).reshape((*before, len(run), *after))
        for index, run in enumerate(split.ranges)
        if run and index == split.ranges.index(run)
    ]
    return memory.contiguous(platform.ops.cat(runs, dim))
