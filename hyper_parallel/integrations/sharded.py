"""What every tool has to know about a sharded model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from hyper_parallel.core.axes import Axes, axes_of
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.parts import broadcast
from hyper_parallel.errors import UsageError
from hyper_parallel.fsdp.lookup import GatheringTable
from hyper_parallel.fsdp.module import FSDPModule, units_in
from hyper_parallel.fsdp.param_group import FSDPParamGroup, group_of
from hyper_parallel.platform import Module, Tensor, get_platform, memory, modules, ops
from hyper_parallel.platform.common.walk import named_modules, named_parameters
from hyper_parallel.runtime import get_rank, get_world_size

FROM_DDP = "Resuming from a checkpoint of DDP", "Resume and save once without that axis."


def is_sharded(model: object) -> bool:
    return isinstance(model, modules.base) and any(
        isinstance(module, FSDPModule) or isinstance(modules.parameter_table(module), GatheringTable)
        for _, module in named_modules(modules, model)
    )


def is_split(model: object) -> bool:
    """By a plan, or by `fully_shard`."""
    return isinstance(model, modules.base) and any(layout_of(p) for _, p in named_parameters(modules, model))


def outer_units(model: Module) -> list[FSDPParamGroup]:
    """The units of modules around the model that have taken weights of it, as that of a PEFT model has."""
    tables = [modules.parameter_table(module) for _, module in named_modules(modules, model)]
    taken = [group_of(p) for table in tables if isinstance(table, GatheringTable) for p in table.sharded.values()]
    inner = set(units_in(model))
    return [unit for unit in dict.fromkeys(taken) if unit not in inner]


def axes_around(model: Module) -> Axes | None:
    roots = [model, *(unit.modules[0] for unit in outer_units(model))]
    return next(filter(None, map(axes_of, roots)), None)


def stages_around(model: Module) -> DeviceMesh | None:
    return axes.pp if (axes := axes_around(model)) else None


def refuse_stages(model: Module, what: str, way_out: str = "Leave that axis out of the mesh.") -> None:
    if stages_around(model):
        raise UsageError(f"{what} needs all layers on each rank, and this model is split by pp. {way_out}")


@contextlib.contextmanager
def without_gradient_sync(model: Module) -> Iterator[None]:
    units = () if stages_around(model) else units_in(model)  # a pipeline reduces within each call
    before = [(unit.options, unit.options.syncs_gradients, unit.options.all_reduces) for unit in units]
    for options, _, _ in before:
        options.syncs_gradients = options.all_reduces = False
    try:
        yield
    finally:
        for options, syncs_gradients, all_reduces in before:
            options.syncs_gradients, options.all_reduces = syncs_gradients, all_reduces


@dataclass(frozen=True)
class DataRanks:
    """The ranks that pass different rows, this one among them. Each has `twins` in all that pass the same."""

    ranks: tuple[int, ...]
    twin_axes: tuple[DeviceMesh, ...] = ()

    @staticmethod
    def of(model: Module) -> DataRanks:
        if axes := axes_around(model):
            return DataRanks.along(axes)
        meshes = [unit.options.mesh for unit in (*outer_units(model), *units_in(model))]
        return DataRanks(_sorted_ranks(max(meshes, key=DeviceMesh.size)))

    @staticmethod
    def along(axes: Axes) -> DataRanks:
        return DataRanks(_sorted_ranks(axes.data), tuple(filter(None, (axes.tp, axes.cp, axes.pp))))

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def index(self) -> int:
        return self.ranks.index(get_rank())

    @property
    def twins(self) -> int:
        return get_world_size() // self.size

    def kept(self, gathered: Tensor) -> Tensor:
        """Of what all ranks have gathered along its first dimension, one copy of each piece."""
        if self.twins == 1:
            return gathered
        pieces = ops.split(gathered, [gathered.shape[0] // get_world_size()] * get_world_size(), 0)
        return ops.cat([pieces[rank] for rank in self.ranks], 0)

    def share_random_state(self) -> None:
        """Give twins the generators of the first of them."""
        device = get_platform().device
        for kind, state in device.rng_state().items() if self.twin_axes else ():
            own = memory.from_numpy(np.frombuffer(state, np.uint8).copy(), "cpu")
            first = broadcast(own, self.twin_axes, doing=f"sharing the random state of the {kind}")
            device.set_rng_state({kind: memory.to_numpy(first).tobytes()})

    def joined(self, other: DataRanks | None) -> DataRanks:
        """For two models that get the same batches. One without twins is right with any rows."""
        if other is None or other.twins == 1:
            return self
        if self.twins > 1 and self.ranks != other.ranks:
            raise UsageError(
                f"One model takes different rows on ranks {other.ranks} and another on {self.ranks}, so no loader "
                "serves both. Parallelize them over the same mesh."
            )
        return other


def _sorted_ranks(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.ravel().tolist()))


def parallelized(model: Any, mesh: DeviceMesh, **options: Any) -> Any:
    """`parallelize` lies above this package, since it ends with `adopt`."""
    return import_module("hyper_parallel").parallelize(model, mesh, **options)
