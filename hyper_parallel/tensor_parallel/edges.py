"""Changes of layout at the edges of modules. Activations stay plain tensors unless a style is asked for DTensors."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

from hyper_parallel.core.wrap import Method, wrap_forward, wrappers_of
from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.dtensor.layout import Layout, Split
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.placements import (
    Partial,
    Placement,
    Replicate,
    Shard,
    as_placement,
    checked_placement,
    is_placement,
)
from hyper_parallel.dtensor.redistribute import (
    copy_to_parallel_region,
    gather_from_sequence_parallel_region,
    redistribute_along,
)
from hyper_parallel.platform import Group, Module, Tensor, autograd, memory
from hyper_parallel.platform.common.collectives import Ranges, filled_ranges, resized
from hyper_parallel.platform.common.lengths import note_cut, ranges_in
from hyper_parallel.platform.common.replay import current_pass

REPLICATE, PARTIAL = Replicate(), Partial()
_SEQUENCE_SHARD = "_hyper_parallel_sequence_shard"


class Placed(NamedTuple):
    """A rank's tensor and how it lies. The runs of a Shard may not be known yet."""

    local: Tensor
    placement: Placement
    ranges: Ranges = ()

    def runs(self, group: Group, label: str) -> Ranges:
        if self.ranges or not isinstance(self.placement, Shard):
            return self.ranges
        return ranges_in(group, self.local.shape, self.placement.dim, f"finding the sizes of {label}")


def one_placement(given: Placement | Sequence[Placement] | None, default: Placement, name: str) -> Placement:
    placement = given[0] if isinstance(given, Sequence) and len(given) == 1 else default if given is None else given
    if not is_placement(placement):
        raise TypeError(f"{name} takes one of hyper_parallel's Shard(dim), Replicate() and Partial(), not {given!r}.")
    return as_placement(placement)


def placed(value: object, declared: Placement, mesh: DeviceMesh, label: str) -> Placed:
    """A DTensor knows how it lies. A plain tensor lies as the plan declares."""
    if isinstance(value, DTensor):
        split, *others = value._layout.splits
        if others or split.mesh.get_group().ranks != mesh.get_group().ranks:
            raise ValueError(f"{label} is a DTensor on {value.device_mesh!r}, but its plan is for {mesh!r}.")
        return Placed(value.to_local(), value.placements[0], split.ranges)
    if not memory.is_tensor(value):
        raise TypeError(f"The plan gives {label} a layout, but it is a {type(value).__name__}, not a tensor.")
    if type(declared) is not Replicate:
        return Placed(value, checked_placement(declared, value.ndim))
    if (dim := getattr(value, _SEQUENCE_SHARD, None)) is not None:
        raise ValueError(
            f"The plan takes {label} for replicated, but it is a rank's part from a SequenceParallel module. Pass "
            f"input_layouts=Shard({dim})."
        )
    return Placed(value, declared)


def mark_sequence_shard(tensor: Tensor, dim: int) -> None:
    """Only so that `placed` can catch a plan that forgets to gather it."""
    setattr(tensor, _SEQUENCE_SHARD, dim)


def moved(value: Placed, target: Placement, group: Group, label: str, wanted: Ranges = ()) -> Placed:
    target = checked_placement(target, value.local.ndim)
    if target == value.placement:
        return value
    if isinstance(target, Shard):
        wanted = wanted or filled_ranges(value.local.shape[target.dim], group.size)
        if not all(wanted):  # on an empty tensor, MindSpore's own layers give gradients from uninitialised memory
            raise ValueError(
                f"Dim {target.dim} of {label} has {wanted[-1].stop} elements, too few to cut among {group.size} ranks. "
                "Pad it, or leave it replicated."
            )
    move = redistribute_along(
        group, value.placement, target, value.runs(group, label), wanted, f"redistributing {label}"
    )
    return Placed(move(value.local), target, wanted if isinstance(target, Shard) else ())


def handed_over(value: Placed, mesh: DeviceMesh, use_local: bool, label: str) -> Tensor | DTensor:
    """A term of a sum is always a DTensor, so that it cannot pass for the sum."""
    if use_local and not isinstance(value.placement, Partial):
        if value.ranges and mesh.device_type != "cpu":
            note_cut(mesh.get_group(), value.ranges)
        return value.local
    shape, split = tuple(value.local.shape), Split(mesh)
    if isinstance(value.placement, Shard):
        split = Split(mesh, value.placement.dim, tuple(value.runs(mesh.get_group(), label)))
        shape = resized(shape, value.placement.dim, split.ranges[-1].stop)
    return DTensor(value.local, Layout(shape, (split,)), (value.placement,), mesh)


class _Scope(threading.local):
    wholes: dict[tuple[object, ...], tuple[Tensor, Tensor]] | None = None


_scope = _Scope()


def whole_for_split_use(value: Placed, group: Group, label: str) -> Tensor:
    """The whole value, for a rank that computes one part of a result from it, so backward sums its gradients.

    Within one call of a module that `share_inputs` was given, each tensor gets one node, and so one collective.
    """
    whole: Tensor = autograd.untraced(_shared_whole, value, group, label)
    return whole


def _shared_whole(value: Placed, group: Group, label: str) -> Tensor:
    tensor = value.local
    if _scope.wholes is None:
        return _whole(value, group, label)
    # Neither a write in between, nor a change of what autograd records, may go unseen.
    state = memory.version(tensor), autograd.is_recording(), id(current_pass())
    key = id(tensor), value.placement, id(group), *state
    if key not in _scope.wholes:
        _scope.wholes[key] = tensor, _whole(value, group, label)  # holding the tensor keeps its id taken
    return _scope.wholes[key][1]


def _whole(value: Placed, group: Group, label: str) -> Tensor:
    if isinstance(value.placement, Shard):
        move = gather_from_sequence_parallel_region(
            group, value.placement.dim, value.runs(group, label), f"gathering {label}"
        )
        return move(value.local)
    return copy_to_parallel_region(group, f"summing the gradient of {label}")(
        moved(value, REPLICATE, group, label).local
    )


def share_inputs(parent: Module) -> None:
    if _sharing not in wrappers_of(parent):
        wrap_forward(parent, _sharing)


def _sharing(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
    outer, _scope.wholes = _scope.wholes, {}
    try:
        return call(*args, **kwargs)
    finally:
        _scope.wholes = outer
