"""Puts a whole tensor together from the parts that its layout describes."""

from __future__ import annotations

import math

from hyper_parallel.dtensor.layout import Layout
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor
from hyper_parallel.platform.common import collectives
from hyper_parallel.platform.common.collectives import zeros_like


def gather_whole(stored: Tensor, layout: Layout, doing: str) -> Tensor:
    """A copy of the whole, with no history, from each rank's stored part. All ranks of the layout must call it."""
    memory = get_platform().memory
    if not math.prod(layout.shape):
        return zeros_like(stored, layout.shape)
    device = memory.device_of(stored)
    if device == "meta":
        raise ValueError(f"A tensor on 'meta' has no values while {doing}. Call hyper_parallel.materialize first.")
    shape, local = tuple(stored.shape) or (1,), layout.local_shape or (1,)
    if shape[1:] != local[1:] or shape[0] < local[0]:
        raise ValueError(
            f"A tensor of shape {tuple(stored.shape)} is not this rank's part, of shape {layout.local_shape}, of a "
            f"whole of shape {layout.shape}. Pass the parameter that it belongs to as `like`."
        )
    part = layout.trim(memory.contiguous(stored)) if layout.local_count else zeros_like(stored, local)
    gathered = False
    for split in reversed(layout.splits):
        if split.dim is not None and split.mesh.size() > 1:
            group = split.mesh.get_group()
            if memory.device_of(part) != group.device_type:  # an offloaded part
                part = memory.copy(part, group.device_type)
            part, gathered = collectives.all_gather(part, group, split.dim, split.ranges, doing), True
    part = memory.alias(part, layout.shape)
    return part if gathered and memory.device_of(part) == device else memory.copy(part, device)
