"""Cuts the parameters that a plan splits, and records the layouts of all of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hyper_parallel.dtensor.dtensor import broadcast
from hyper_parallel.dtensor.layout import Layout, Split, layout_of, set_layout
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.style import Change, Cut, Site
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Module, Tensor
from hyper_parallel.platform.common.walk import join_names, named_modules

# Where cutting makes a new parameter, the old one points to it: a tie may lie outside the module being planned.
_SUCCESSOR = "_hyper_parallel_successor"
_SPLIT_NAMES = "_hyper_parallel_split_names"  # on a module: its parameters that some style computes with in parts


def check_cuts(root: Module, mesh: DeviceMesh, changes: Sequence[tuple[Site, Change]]) -> dict[int, Cut]:
    """The cut of each parameter, by its id, after checking that all its users agree on it."""
    planned: dict[tuple[int, str], Cut] = {}
    for site, change in changes:
        for key, cut in change.cuts.items():
            if (id(site.module), key) in planned or key in vars(site.module).get(_SPLIT_NAMES, ()):
                raise ValueError(f"The {key} of {site.label} would be split twice. Give it one style.")
            planned[id(site.module), key] = cut
    users: dict[int, tuple[str, Cut | None]] = {}
    for name, module, key, parameter in _slots(root):
        layout = layout_of(parameter)
        if layout is not None and any(split.mesh != mesh for split in layout.splits):
            raise ValueError(
                f"'{name}' is already laid out over another mesh. Apply the tensor-parallel plan first, then the "
                "other styles, recompute and fully_shard."
            )
        earlier = _cut_of(layout)
        wanted = planned.get((id(module), key), earlier if key in vars(module).get(_SPLIT_NAMES, ()) else None)
        other, theirs = users.setdefault(id(parameter), (name, earlier or wanted))
        if wanted != theirs:
            tie = "a parameter that was split earlier" if other == name else f"'{other}'"
            raise ValueError(
                f"'{name}' is tied to {tie}, but the plan does not split them alike. Give a tied embedding "
                "RowwiseParallel and its head ColwiseParallel, in one plan, or leave both out."
            )
    for site, change in changes:
        if change.cuts:
            vars(site.module)[_SPLIT_NAMES] = (*vars(site.module).get(_SPLIT_NAMES, ()), *change.cuts)
    return {identity: cut for identity, (_, cut) in users.items() if cut is not None}


def place_parameters(root: Module, mesh: DeviceMesh, cuts: dict[int, Cut], replicate: bool, source: int | None) -> None:
    modules = get_platform().modules
    for _, module, key, parameter in list(_slots(root)):
        cut, current = cuts.get(id(parameter)), _current(parameter)
        layout = layout_of(current)
        if cut is not None and _cut_of(layout) is None:
            current = _cut(current, mesh, cut, source if layout is None else None)
        elif layout is None and replicate:
            _replicate(current, mesh, source)
        modules.parameter_table(module)[key] = current
        if key in vars(module):
            vars(module)[key] = current


def _slots(root: Module) -> Iterator[tuple[str, Module, str, Tensor]]:
    modules = get_platform().modules
    for prefix, module in named_modules(modules, root):
        for key, parameter in modules.parameter_table(module).items():
            if parameter is not None:
                yield join_names(prefix, key), module, key, _current(parameter)


def _current(parameter: Tensor) -> Tensor:
    current: Tensor = vars(parameter).get(_SUCCESSOR, parameter)
    return current


def _cut_of(layout: Layout | None) -> Cut | None:
    split = None if layout is None else layout.splits[0]
    return None if split is None or split.dim is None else Cut(split.dim, split.ranges)


def _cut(parameter: Tensor, mesh: DeviceMesh, cut: Cut, source: int | None) -> Tensor:
    platform = get_platform()
    memory = platform.memory
    layout = Layout(tuple(parameter.shape), (Split(mesh, *cut),))
    if memory.device_of(parameter) == "meta":
        part = memory.zeros(layout.local_shape, memory.dtype_name(parameter), "meta")
    else:
        part = layout.cut(_from_source(parameter, mesh, source))
    new = platform.modules.reshaped_parameter(parameter, part)
    set_layout(new, layout)
    if new is not parameter:
        vars(parameter)[_SUCCESSOR] = new
    return new


def _replicate(parameter: Tensor, mesh: DeviceMesh, source: int | None) -> None:
    platform = get_platform()
    if source is not None and mesh.size() > 1 and platform.memory.device_of(parameter) != "meta":
        platform.modules.set_data(parameter, platform.memory.copy(_from_source(parameter, mesh, source)))
    set_layout(parameter, Layout(tuple(parameter.shape)).replicated(mesh))


def _from_source(parameter: Tensor, mesh: DeviceMesh, source: int | None) -> Tensor:
    memory = get_platform().memory
    if source is None:
        return parameter
    if (device := memory.device_of(parameter)) == mesh.device_type:
        return broadcast(parameter, [mesh], source)
    return memory.copy(broadcast(memory.copy(parameter, mesh.device_type), [mesh], source), device)
