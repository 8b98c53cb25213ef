"""Moves values between a full tensor and the padded parts that its ranks store."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hyper_parallel.dtensor.layout import Layout
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.platform import Shape, Tensor, memory
from hyper_parallel.platform.common import collectives
from hyper_parallel.platform.common.collectives import zeros_like

_LARGE = 1 << 15
PENDING = "_hyper_parallel_pending"  # on a shard: brings in what the user may have written to a gathered copy


def catch_up(shard: Tensor) -> None:
    """Before a shard's values are read or written."""
    if pending := vars(shard).get(PENDING):
        pending()


def broadcast(
    tensor: Tensor,
    axes: Sequence[DeviceMesh],
    source: int = 0,
    doing: str = "broadcasting a tensor",
    *,
    paced: bool = False,
) -> Tensor:
    """The values of the rank at index `source` of each of these 1-D meshes, with no history."""
    for group in [axis.get_group() for axis in axes if axis.size() > 1 and all(tensor.shape)]:
        if not 0 <= source < group.size:
            raise ValueError(f"src_data_rank={source} is not an index into the mesh's ranks {list(group.ranks)}.")
        is_there = memory.device_of(tensor) == group.device_type
        tensor = memory.contiguous(tensor) if is_there else memory.copy(tensor, group.device_type)
        (tensor,) = group.broadcast([tensor], source, doing)()
        if paced and math.prod(tensor.shape) >= _LARGE:
            group.barrier(doing)  # or the sender runs ahead, and buffers a copy of the whole model
    return tensor


def from_first_rank(whole: Tensor, layout: Layout, doing: str, source: int = 0) -> Tensor:
    """The values of a weight that one of the layout's ranks has passed in.

    Not across pipeline stages, which reach a tied weight at different times: the schedule makes their copies equal.
    """
    axes = [split.mesh for split in layout.splits if split.dim is not None or split.mesh.mesh_dim_names != ("pp",)]
    return broadcast(whole, axes, source, doing, paced=True)


def padded(part: Tensor, shape: Shape, device: str) -> Tensor:
    """A new tensor that starts with the values of `part`, and ends in zeros."""
    stored = memory.zeros(shape, memory.dtype_name(part), device)
    if all(part.shape):
        memory.write(stored, part)
    return stored


def padded_part(whole: Tensor, layout: Layout, like: Tensor) -> Tensor:
    """This rank's part of a whole, stored as `like` is."""
    return padded(layout.cut(whole), memory.shape_of(like), memory.device_of(like))


def gather_whole(stored: Tensor, layout: Layout, doing: str) -> Tensor:
    """A copy of the whole, with no history, from each rank's stored part. All ranks of the layout must call it."""
    if not math.prod(layout.shape):
        return zeros_like(stored, layout.shape)
    device = memory.device_of(stored)
    if device == "meta":
        raise ValueError(f"A tensor on 'meta' has no values while {doing}. Call hyper_parallel.materialize first.")
    catch_up(stored)
    shape, local = memory.shape_of(stored) or (1,), layout.local_shape or (1,)
    if shape[1:] != local[1:] or shape[0] < local[0]:
        raise ValueError(
            f"A tensor of shape {memory.shape_of(stored)} is not this rank's part, of shape {layout.local_shape}, of a "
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
