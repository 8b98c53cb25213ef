"""Norms of tensors that are split over ranks. Padding never counts, and replicated values count once."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.platform import Group, Tensor, memory, ops

_DOING = "taking the norm of gradients"


def total_norm(pairs: Sequence[tuple[Tensor, Tensor | None]], order: float, pp_mesh: DeviceMesh | None) -> Tensor:
    """One norm over all of several tensors, each given after the parameter that it is laid out like."""
    stages = set(pp_mesh.mesh.ravel().tolist()) if pp_mesh else set()
    alike: dict[tuple[tuple[Group, ...], str], list[Tensor]] = {}
    for parameter, tensor in pairs:
        layout = layout_of(parameter)
        tensors = alike.setdefault((layout.cutting_groups if layout else (), memory.device_of(parameter)), [])
        if tensor is None or (layout and not _counts(layout, stages)):
            continue
        is_padded = layout is not None and memory.shape_of(tensor) != layout.local_shape
        tensors.append(layout.trim(memory.contiguous(tensor)) if layout and is_padded else tensor)
    norms = {
        key: ops.norm(tensors, order) if tensors else memory.zeros((), "float32", key[1])
        for key, tensors in alike.items()
    }
    first_split = next((key for key in norms if key[0]), None)
    for key in [key for key in norms if first_split and not key[0]]:
        # Ranks should agree on what is not split. Averaging makes sure that they at least agree on the norm.
        assert first_split
        share = math.prod(group.size for group in first_split[0]) ** (-1 / order)
        norms[first_split] = ops.norm([norms[first_split], _on(norms.pop(key) * share, first_split[1])], order)
    device = next(iter(norms))[1] if norms else "cpu"
    parts = [_on(_joined(norm, groups, order), device) for (groups, _), norm in norms.items()]
    norm = parts[0] if len(parts) == 1 else ops.norm(parts or [memory.zeros((), "float32", device)], order)
    return _on(_joined(norm, [axis.get_group() for axis in pp_mesh.axes], order), device) if pp_mesh else norm


def whole_norms(local: Sequence[Tensor], layouts: Sequence[Layout], order: float) -> list[Tensor]:
    """The norm of each of several tensors, from the norms of this rank's parts."""
    alike: dict[tuple[Group, ...], list[int]] = {}
    for index, layout in enumerate(layouts):
        alike.setdefault(layout.cutting_groups, []).append(index)
    results = list(local)
    for groups, indices in alike.items():
        if groups:
            own = [local[i] if _counts(layouts[i], set()) else local[i] * 0 for i in indices]
            terms = ops.cat([ops.cast(_on(norm, groups[0].device_type), "float32").reshape((1,)) for norm in own], 0)
            terms = terms if order == math.inf else terms**order
            for group in groups:
                (terms,) = group.all_reduce([terms], _DOING, "max" if order == math.inf else "sum")()
            terms = terms if order == math.inf else terms ** (1 / order)
            for position, i in enumerate(indices):
                results[i] = ops.cast(_on(terms[position], memory.device_of(local[i])), memory.dtype_name(local[i]))
    return results


def any_rank(flag: Tensor, layouts: Sequence[Layout]) -> Tensor:
    """The largest `flag` among the ranks that these tensors are split over."""
    for group in dict.fromkeys(group for layout in layouts for group in layout.cutting_groups):
        (flag,) = group.all_reduce([_on(flag, group.device_type)], "checking gradients for overflow", "max")()
    return flag


def _counts(layout: Layout, stages: set[int]) -> bool:
    """Whether this rank's part is to be counted, among the ranks that will add theirs."""
    return layout.local_count > 0 and (
        layout.is_first_replica
        or all(
            split.is_first_replica
            for split in layout.splits
            if split.dim is not None or stages.issuperset(split.mesh.get_group().ranks)
        )
    )


def _joined(norm: Tensor, groups: Sequence[Group], order: float) -> Tensor:
    for group in groups:
        piece = _on(norm, group.device_type)
        norm = ops.norm(group.all_gather([piece], [(group.size,)], _DOING)(), order)
    return norm


def _on(tensor: Tensor, device: str) -> Tensor:
    return tensor if memory.device_of(tensor) == device else memory.copy(tensor, device)
