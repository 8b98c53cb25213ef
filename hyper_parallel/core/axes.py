"""What each axis of a mesh is for, by its name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np

from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.errors import UsageError
from hyper_parallel.platform import Module, modules
from hyper_parallel.platform.common.walk import named_modules

_ROLES = ("pp", "dp_replicate", "dp_shard", "ep", "cp", "tp")
_OTHER_NAMES = {"dp": "dp_shard", "fsdp": "dp_shard", "shard": "dp_shard", "replicate": "dp_replicate"}
_UNNAMED = {1: ("dp_shard",), 2: ("dp_replicate", "dp_shard")}
_KEY = "_hyper_parallel_axes"


@dataclass(frozen=True)
class Axes:
    """The meshes through this rank. An axis of one rank is None."""

    world: DeviceMesh
    data: DeviceMesh  # the ranks that pass different rows
    weights: DeviceMesh  # for `fully_shard`: those, and the ranks that hold other tokens of the same rows
    expert_weights: DeviceMesh  # those of them that hold the same experts
    tp: DeviceMesh | None = None
    cp: DeviceMesh | None = None
    ep: DeviceMesh | None = None
    pp: DeviceMesh | None = None

    @staticmethod
    def of(mesh: DeviceMesh) -> Axes:
        roles = _roles_of(mesh)
        order = [*roles, *(role for role in _ROLES if role not in roles)]
        grid = mesh.mesh.reshape(mesh.shape + (1,) * (len(order) - mesh.ndim))
        whole = DeviceMesh(mesh.device_type, np.transpose(grid, list(map(order.index, _ROLES))), mesh_dim_names=_ROLES)

        def joined(*names: str) -> str:
            wide = [name for name in names if whole.size(name) > 1] or [names[0]]
            if len(wide) > 1:
                whole[wide].flatten()
            return "_".join(wide)

        def sharding(*names: str) -> DeviceMesh:
            name = joined(*names)
            return whole["dp_replicate", name] if whole.size("dp_replicate") > 1 else whole[name]

        wide = {name: whole[name] for name in ("tp", "cp", "ep", "pp") if whole.size(name) > 1}
        data = whole[joined("dp_replicate", "dp_shard", "ep")]
        return Axes(mesh, data, sharding("dp_shard", "ep", "cp"), sharding("dp_shard", "cp"), **wide)

    @property
    def splits(self) -> list[str]:
        """The axes that are not plain data parallelism."""
        return [name for name in ("tp", "cp", "ep", "pp") if getattr(self, name)]

    def __deepcopy__(self, memo: object) -> Axes:
        return self


def remember_axes(model: Module, axes: Axes) -> None:
    vars(model)[_KEY] = axes


def axes_of(model: Module) -> Axes | None:
    """Those that `parallelize` used on the model, or on one that it wraps."""
    found = (vars(module)[_KEY] for _, module in named_modules(modules, model) if _KEY in vars(module))
    return cast("Axes | None", next(found, None))


def _roles_of(mesh: DeviceMesh) -> list[str]:
    names = mesh.mesh_dim_names or _UNNAMED.get(mesh.ndim, ())
    roles = [_OTHER_NAMES.get(str(name).lower(), str(name).lower()) for name in names]
    if not roles or not set(roles) <= set(_ROLES) or len(set(roles)) < len(roles):
        raise UsageError(
            f"parallelize goes by the names of a mesh's axes, and {mesh.mesh_dim_names} does not say what each is for. "
            f"Give init_device_mesh different mesh_dim_names from {', '.join(_ROLES)}. 'dp' stands for dp_shard."
        )
    return roles
