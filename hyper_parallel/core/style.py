"""What `parallelize_module` asks of a style."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hyper_parallel.core.wrap import Method, Wrapper
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.platform import Module, modules
from hyper_parallel.platform.common.collectives import filled_ranges


@dataclass(frozen=True)
class Site:
    """A module that a plan's key matched."""

    name: str  # in the module that the plan was given
    module: Module
    parent: Module | None
    mesh: DeviceMesh

    @property
    def label(self) -> str:
        return f"'{self.name}'" if self.name else f"this {type(self.module).__name__}"


class Cut(NamedTuple):
    """Each rank's run of a parameter."""

    dim: int
    ranges: tuple[range, ...]


@dataclass(frozen=True)
class Change:
    """What a style will do to a module, once the whole plan has been found sound."""

    cuts: Mapping[str, Cut] = field(default_factory=dict)  # by the names of the module's own parameters
    around: Wrapper | None = None
    finish: Callable[[], object] | None = None  # runs last


class ParallelStyle:
    """The base of all styles. One of your own overrides `split`, `forward`, `_apply`, or several of them."""

    # Whether the mesh's ranks all work on the same samples, so that uncut parameters are replicas over it.
    replicates_parameters = True

    def split(self, module: Module, device_mesh: DeviceMesh) -> Mapping[str, int]:
        """For each of the module's own parameters that is to be cut among the ranks, the dimension."""
        return {}

    def forward(self, module: Module, device_mesh: DeviceMesh, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Runs in place of the module's forward, which is `call`."""
        return call(*args, **kwargs)

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> object:
        """Any other change to the module, in place. It has this name in torch."""
        return module

    def plan(self, site: Site) -> Change:
        """Check the site and say what to do there. It changes nothing."""
        mesh, cuts = site.mesh, {}
        for name, dim in self.split(site.module, mesh).items():
            cuts[name] = even_cut(site, name, dim)

        def around(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
            return self.forward(module, mesh, call, *args, **kwargs)

        has_forward = type(self).forward is not ParallelStyle.forward
        return Change(cuts, around if has_forward else None, lambda: self._apply(site.module, mesh))


def even_cut(site: Site, name: str, dim: int) -> Cut:
    """Runs as equal as they can be, none of them empty."""
    shape = whole_shape(site, name)
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"The {name} of {site.label}, of shape {shape}, has no dimension {dim} to split.")
    if shape[dim] < site.mesh.size():
        raise ValueError(
            f"The {name} of {site.label}, of shape {shape}, is too small to split along dimension {dim} among "
            f"{site.mesh.size()} ranks. Leave it out of the plan."
        )
    return Cut(dim % len(shape), filled_ranges(shape[dim], site.mesh.size()))


def whole_shape(site: Site, name: str) -> tuple[int, ...]:
    parameter = modules.parameter_table(site.module).get(name)
    if parameter is None:
        raise ValueError(
            f"{site.label} has no parameter named {name!r} to split. Apply the plan before anything that replaces it, "
            "such as weight normalisation or quantisation."
        )
    layout = layout_of(parameter)
    return tuple(parameter.shape) if layout is None else layout.shape
