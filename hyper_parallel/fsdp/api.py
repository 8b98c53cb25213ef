"""`fully_shard`: makes a unit of a module's parameters."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from hyper_parallel.core.guards import guard_initializers, guard_module
from hyper_parallel.core.params import KEPT_EQUAL
from hyper_parallel.dtensor import DeviceMesh, init_device_mesh
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.mesh import as_mesh
from hyper_parallel.dtensor.parts import from_first_rank
from hyper_parallel.dtensor.placements import Shard, as_placement
from hyper_parallel.fsdp.late import LateParameters
from hyper_parallel.fsdp.lookup import GatheringTable, follow_shards
from hyper_parallel.fsdp.module import FSDPModule, make_sharded, unit_of
from hyper_parallel.fsdp.param import FSDPParam, fsdp_param_of
from hyper_parallel.fsdp.param_group import FSDPParamGroup, group_of
from hyper_parallel.fsdp.policies import CPUOffloadPolicy, FSDPOptions, MixedPrecisionPolicy, OffloadPolicy, as_policy
from hyper_parallel.platform import Group, Module, Tensor, get_platform, guards, memory, modules, platform_for
from hyper_parallel.platform.common.transfers import uploaded
from hyper_parallel.platform.common.walk import join_names, named_modules, named_parameters
from hyper_parallel.runtime import get_world_size

M = TypeVar("M")

_FULL_PRECISION, _NO_OFFLOAD = MixedPrecisionPolicy(), OffloadPolicy()
_numbers: weakref.WeakKeyDictionary[Group, dict[bytes, Iterator[int]]] = weakref.WeakKeyDictionary()


def fully_shard(
    module: M,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = True,
    shard_placement_fn: Callable[[Any], object] | None = None,
    mp_policy: MixedPrecisionPolicy = _FULL_PRECISION,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: Iterable[Tensor] | None = None,
) -> M:
    """Shard a module's parameters over the ranks, in place, and return it. Apply it to inner modules first.

    The parameters that no inner call has taken form one unit: they are gathered together before its forward, and
    their gradients are reduced together. All ranks start from the first rank's values.

    Args:
        module: An `nn.Module` or `nn.Cell`, or a list of them to make one unit of.
        mesh: 1-D to shard, or (replicate, shard). The default shards over all ranks, on the best device.
        reshard_after_forward: Whether to free the whole weights after forward, and gather them again in backward.
        shard_placement_fn: For a parameter, the `Shard(dim)` to cut it along, or None for the first dimension.
        mp_policy: The dtypes to compute and reduce in.
        offload_policy: Where shards are kept.
        ignored_params: Parameters to leave alone: they are not sharded or moved, nor their gradients reduced.
    """
    roots: list[Module] = list(module) if isinstance(module, (list, tuple)) else [module]
    if not roots:
        raise ValueError("fully_shard needs a module, or a list of at least one.")
    for root in roots:
        platform_for(root)
    if not (reshard_after_forward is None or isinstance(reshard_after_forward, int)):
        raise TypeError(f"reshard_after_forward must be True or False, not {reshard_after_forward!r}.")
    mp_policy = as_policy(mp_policy, "mp_policy", MixedPrecisionPolicy)
    offload_policy = as_policy(offload_policy, "offload_policy", CPUOffloadPolicy, OffloadPolicy)
    ignored = {id(parameter): parameter for parameter in _checked_ignored(ignored_params)}
    mesh = _checked_mesh(mesh)
    members, inner = _members(roots)
    _check_unsharded(roots, members)
    _check_parameters(members, mesh, ignored)
    dims = _chosen_dims(members, mesh, ignored, shard_placement_fn) if shard_placement_fn else {}

    # Counted for each mesh: replicas compare labels too, and their shard groups may have served other models.
    number = next(_numbers.setdefault(mesh.get_group(-1), {}).setdefault(mesh.mesh.tobytes(), itertools.count(1)))
    unit = FSDPParamGroup(
        roots, FSDPOptions(f"'{type(roots[0]).__name__}' (unit {number})", mesh, mp_policy, offload_policy)
    )
    unit.options.reshards_after_forward = reshard_after_forward is None or bool(reshard_after_forward)
    for path, member in members:
        _take_parameters(unit, path, member, mesh, ignored, dims)
        _share_buffers(unit, path, member, mesh)
        guard_initializers(member)
    for parameter in ignored.values():
        vars(parameter)[KEPT_EQUAL] = True
    unit.params.settle()
    for _, member in members:
        guards.refresh(member)
        follow_shards(member)
    below = [other for child in inner for other in unit_of(child).family]
    unit.family = list(dict.fromkeys([unit, *unit.tied_groups, *below]))
    for root in roots:
        _name_inner_units(root)
        make_sharded(root, unit)
    if mesh.size() > 1 or unit.options.converts_weights:
        unit.late = LateParameters(unit.options, roots, FSDPModule)
    return module


def _members(roots: Sequence[Module]) -> tuple[list[tuple[str, Module]], list[Module]]:
    """The modules of the new unit with their names, and the sharded modules at which it ends."""
    members: dict[int, tuple[str, Module]] = {}
    inner: list[Module] = []
    stack = [(str(i) if len(roots) > 1 else "", root) for i, root in reversed(list(enumerate(roots)))]
    while stack:
        path, module = stack.pop()
        if isinstance(module, FSDPModule):
            inner.append(module)
        elif id(module) not in members:
            members[id(module)] = path, module
            stack += reversed([(join_names(path, name), child) for name, child in modules.children(module)])
    return list(members.values()), inner


def _take_parameters(
    unit: FSDPParamGroup, path: str, module: Module, mesh: DeviceMesh, ignored: Container[int], dims: dict[int, int]
) -> None:
    table, statistics = modules.parameter_table(module), modules.statistics(module)
    for name, value in list(table.items()):
        if value is None or id(value) in ignored or name in statistics:
            continue
        parameter = fsdp_param_of(value)
        if parameter is None:
            # Kernels want a norm's weights in the dtype of its statistics.
            parameter = FSDPParam(
                value, join_names(path, name), unit.options, mesh, not statistics, dims.get(id(value), 0)
            )
            unit.add(parameter)
        elif group_of(parameter) is not unit and group_of(parameter) not in unit.tied_groups:
            unit.tied_groups.append(group_of(parameter))
        if not isinstance(table, GatheringTable):
            table = GatheringTable(table)
            modules.parameter_table(module, table)
        if name not in table.sharded:
            table.add(name, parameter)
            group_of(parameter).unsharded.sites.append(
                (vars(module), name, group_of(parameter).parameters.index(parameter))
            )

    if isinstance(table, GatheringTable):
        guard_module(module)


def _share_buffers(unit: FSDPParamGroup, path: str, module: Module, mesh: DeviceMesh) -> None:
    """Give buffers the first rank's values and the mesh's device. From then on each rank keeps its own."""
    table = modules.buffer_table(module)
    layout = Layout(())
    for axis in mesh.axes:
        layout = layout.replicated(axis)
    for name, buffer in table.items():
        if buffer is None or memory.device_of(buffer) == "meta":
            continue
        values = from_first_rank(buffer, layout, f"sharing '{join_names(path, name)}'")
        # It may also lie on another rank's accelerator.
        is_here = memory.device_of(buffer) == unit.options.device and uploaded(buffer, unit.options.device) is buffer
        if not (is_here and memory.is_contiguous(buffer)):
            table[name] = memory.copy(values, unit.options.device)
        elif mesh.size() > 1:
            memory.write(buffer, values)


def _name_inner_units(root: Module) -> None:
    for path, module in reversed(list(named_modules(modules, root))[1:]):
        if isinstance(module, FSDPModule):
            unit_of(module).options.label = f"'{path}'"


def _chosen_dims(
    members: list[tuple[str, Module]], mesh: DeviceMesh, ignored: Container[int], choose: Callable[[Any], object]
) -> dict[int, int]:
    dims = {}
    for path, module in members:
        for name, value in modules.parameter_table(module).items():
            if value is None or id(value) in ignored or fsdp_param_of(value) or (chosen := choose(value)) is None:
                continue
            shape, placement = memory.shape_of(value) or (1,), as_placement(chosen)
            if not (isinstance(placement, Shard) and -len(shape) <= placement.dim < len(shape)):
                raise ValueError(
                    f"shard_placement_fn gave {chosen!r} for '{join_names(path, name)}' of shape {shape}. Return "
                    "Shard(dim) for one of its dimensions, or None."
                )
            dims[id(value)] = dim = placement.dim % len(shape)
            if dim and (shape[dim] % mesh.shape[-1] or not all(shape)):
                raise ValueError(
                    f"shard_placement_fn cuts '{join_names(path, name)}' of shape {shape} along dimension {dim}, which "
                    f"{mesh.shape[-1]} ranks do not divide. Only the first dimension may be uneven: return None for it."
                )
    return dims


def _check_unsharded(roots: Sequence[Module], members: list[tuple[str, Module]]) -> None:
    tables = [modules.parameter_table(member) for _, member in members]
    taken = [parameter for table in tables if isinstance(table, GatheringTable) for parameter in table.sharded.values()]
    # A member may also be sharded because another unit shares it. Only a unit that contains the root is an error.
    owners = [module for unit in {group_of(parameter) for parameter in taken} for module in unit.modules]
    enclosed = {id(module) for owner in owners for _, module in named_modules(modules, owner)}
    for root in roots:
        name = type(root).__name__
        if isinstance(root, FSDPModule) or sum(root is other for other in roots) > 1:
            raise ValueError(f"fully_shard was applied to this {name} twice. Apply it to each module once.")
        if id(root) in enclosed:
            raise ValueError(f"A parent of this {name} is already sharded. Apply fully_shard to inner modules first.")


def _checked_ignored(ignored: Iterable[Tensor] | None) -> list[Tensor]:
    parameters = [] if ignored is None else [ignored] if memory.is_tensor(ignored) else list(ignored)
    for parameter in parameters:
        if not memory.is_tensor(parameter):
            raise TypeError(f"ignored_params holds parameters, not a {type(parameter).__name__}.")
    return parameters


def _checked_mesh(mesh: object) -> DeviceMesh:
    if mesh is None:
        return init_device_mesh(get_platform().device.available()[0], (get_world_size(),))
    mesh = as_mesh(mesh)
    if mesh.ndim > 2:
        raise ValueError(
            f"fully_shard takes a 1-D mesh, or a 2-D one of (replicate, shard), not {mesh!r}. Slice it by name."
        )
    return mesh


def _check_parameters(members: list[tuple[str, Module]], mesh: DeviceMesh, ignored: Container[int]) -> None:
    """Before anything is changed."""
    others = set(mesh.mesh.ravel().tolist()) - {mesh.get_rank()}
    for path, module in members:
        if guards.is_compiled_whole(module) and any(named_parameters(modules, module)):
            raise ValueError(
                f"The forward of {path or type(module).__name__!r} is compiled by jit, which would take its gathered "
                "weights for constants. Remove jit, or apply it to a function that gets the weights as arguments."
            )
        for name, value in modules.parameter_table(module).items():
            if value is None or id(value) in ignored or fsdp_param_of(value):
                continue
            try:
                memory.dtype_name(value), tuple(value.shape)
            except (RuntimeError, TypeError) as error:
                raise ValueError(f"'{join_names(path, name)}' cannot be sharded: {error}") from None
            for split in (layout_of(value) or Layout(())).splits:
                if split.dim is not None and not others.isdisjoint(split.mesh.mesh.tolist()):
                    raise ValueError(
                        f"'{join_names(path, name)}' is already split over {split.mesh!r}, which overlaps {mesh!r}. "
                        "Give fully_shard the other dimensions of the mesh."
                    )
