"""Cuts the parameters that a plan splits, and records the layouts of all of them."""

from __future__ import annotations

from collections.abc import Sequence

from hyper_parallel.core.params import replace_parameter, shard_parameter
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.core.style import Change, Cut, Site
from hyper_parallel.dtensor.layout import Layout, layout_of, set_layout
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.parts import broadcast
from hyper_parallel.platform import Module, Tensor, memory, modules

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
    for _, module, key, parameter in _slots(root):
        cut, current = cuts.get(id(parameter)), _current(parameter)
        layout = layout_of(current)
        if cut is not None and _cut_of(layout) is None:
            current = _cut(current, mesh, cut, source if layout is None else None)
        elif layout is None and replicate:
            _replicate(current, mesh, source)
        replace_parameter(module, key, current)


def _slots(root: Module) -> list[tuple[str, Module, str, Tensor]]:
    return [(one.name, one.module, one.key, _current(one.tensor)) for one in named_tensors(root) if one.is_parameter]


def _current(parameter: Tensor) -> Tensor:
    current: Tensor = vars(parameter).get(_SUCCESSOR, parameter)
    return current


def _cut_of(layout: Layout | None) -> Cut | None:
    split = None if layout is None else layout.splits[0]
    return None if split is None or split.dim is None else Cut(split.dim, split.ranges)


def _cut(parameter: Tensor, mesh: DeviceMesh, cut: Cut, source: int | None) -> Tensor:
    device, doing = memory.device_of(parameter), "splitting a parameter"
    new = shard_parameter(
        parameter, lambda old: Layout(old.shape).split(mesh, *cut), doing, source=source, device=device
    )
    if new is not parameter:
        vars(parameter)[_SUCCESSOR] = new
    return new


def _replicate(parameter: Tensor, mesh: DeviceMesh, source: int | None) -> None:
    layout = Layout(tuple(parameter.shape)).replicated(mesh)
    if source is not None and mesh.size() > 1 and (device := memory.device_of(parameter)) != "meta":
        modules.set_data(parameter, memory.copy(broadcast(parameter, [mesh], source), device))
    set_layout(parameter, layout)
