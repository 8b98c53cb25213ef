"""Ranks arranged in a grid with named dimensions."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hyper_parallel.platform import Group, get_platform
from hyper_parallel.platform.common.comm import as_native, group_ranks
from hyper_parallel.runtime import get_rank, get_world_size
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport.arrays import Array

_TORCH_MESHES = "torch.distributed.device_mesh"
_adopted: dict[str, DeviceMesh] = {}


class _Entered(threading.local):
    meshes: tuple[DeviceMesh, ...] = ()


_entered = _Entered()


class DeviceMesh:
    """A grid of global ranks that includes this one. Slicing by name gives the part that this rank lies in."""

    def __init__(self, device_type: str, mesh: object, *, mesh_dim_names: Sequence[str] | None = None) -> None:
        self.device_type = device_type
        self.mesh: Array = np.array(mesh.tolist() if hasattr(mesh, "tolist") else mesh)
        self.mesh_dim_names = _checked_names(mesh_dim_names, self.mesh.ndim)
        rank, size = get_rank(), get_world_size()
        ranks = self.mesh.ravel()
        if not (self.mesh.ndim and ranks.dtype.kind == "i" and np.isin(ranks, np.arange(size)).all()):
            raise ValueError(f"A mesh is a grid of ranks from 0 to {size - 1}, not {self.mesh.tolist()}.")
        if np.unique(ranks).size != ranks.size or rank not in ranks:
            raise ValueError(f"A mesh holds each rank once, this one ({rank}) too. {self.mesh.tolist()} does not.")
        self._coordinate = tuple(int(i) for i in np.argwhere(self.mesh == rank)[0])
        self._flattened: dict[str, DeviceMesh] = {}
        self._parent: DeviceMesh | None = None
        self._places: list[int] = ranks.tolist()  # with no `_parent`, the ranks of the mesh that it came from
        # Made now, while all ranks are here together: NCCL and HCCL need that.
        self._groups = [self._make_group(dim) for dim in range(self.ndim)]

    @staticmethod
    def from_group(
        group: object, device_type: str, mesh: object = None, *, mesh_dim_names: Sequence[str] | None = None
    ) -> DeviceMesh:
        """The mesh of one group, ours or torch's, or of a list of them, one for each dimension of `mesh`."""
        lines = [group_ranks(each) for each in (group if isinstance(group, list | tuple) else [group])]
        if mesh is None and len(lines) != 1:
            raise ValueError(f"from_group needs `mesh`, the grid of ranks that its {len(lines)} groups run through.")
        grid = np.array(lines[0] if mesh is None else mesh.tolist() if hasattr(mesh, "tolist") else mesh)
        here = np.argwhere(grid == get_rank())[:1].ravel().tolist()
        through = [grid[(*here[:dim], slice(None), *here[dim + 1 :])].tolist() for dim in range(len(here))]
        if list(map(sorted, through)) != list(map(sorted, lines)):
            raise ValueError(
                f"The mesh {grid.tolist()} puts rank {get_rank()} in groups of ranks {through}, not {lines}. Give one "
                "group for each dimension, in their order."
            )
        return DeviceMesh(device_type, grid, mesh_dim_names=mesh_dim_names)

    @property
    def ndim(self) -> int:
        return self.mesh.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mesh.shape

    @cached_property
    def axes(self) -> tuple[DeviceMesh, ...]:
        """The 1-D meshes through this rank, one for each dimension."""
        if self.ndim == 1:
            return (self,)
        names = [(name,) for name in self.mesh_dim_names] if self.mesh_dim_names else [None] * self.ndim
        axes = [DeviceMesh(self.device_type, g.ranks, mesh_dim_names=name) for g, name in zip(self._groups, names)]
        for axis in axes:
            axis._parent = self
        return tuple(axes)

    def size(self, mesh_dim: int | str | None = None) -> int:
        return self.mesh.size if mesh_dim is None else self.shape[self._dim(mesh_dim)]

    def get_rank(self) -> int:
        return int(self.mesh[self._coordinate])

    def get_coordinate(self) -> tuple[int, ...]:
        return self._coordinate

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        if isinstance(mesh_dim, str) and mesh_dim in self._flattened:
            return self._flattened[mesh_dim].get_local_rank()
        return self._coordinate[self._dim(mesh_dim)]

    def get_group(self, mesh_dim: int | str | None = None) -> Group:
        """The ranks that differ from this one along one dimension only. torch.distributed takes it as `group=`."""
        if isinstance(mesh_dim, str) and mesh_dim in self._flattened:
            return self._flattened[mesh_dim].get_group()
        return self._groups[self._dim(mesh_dim)]

    def get_all_groups(self) -> list[Group]:
        return list(self._groups)

    def __getitem__(self, names: str | Sequence[str]) -> DeviceMesh:
        """`mesh["tp"]`, `mesh["dp", "tp"]`, or the name of a flattened mesh."""
        names = (names,) if isinstance(names, str) or not isinstance(names, Sequence) else tuple(names)
        if len(names) == 1 and names[0] in self._flattened:
            return self._flattened[names[0]]
        if not names or len(set(names)) != len(names):
            raise ValueError(f"Slice a mesh by one or more different names, not {names}.")
        # A flattened dimension stands for the ones that it was made of.
        spans = [self._span(name) for name in names]
        dims = [dim for span in spans for dim in span]
        if len(set(dims)) != len(dims):
            raise ValueError(f"The mesh dimensions {names} overlap.")
        shape = [math.prod(self.shape[dim] for dim in span) for span in spans]
        part = DeviceMesh(self.device_type, self._through_here(dims).reshape(shape), mesh_dim_names=names)
        part._parent = self
        return part

    def flatten(self, name: str | None = None) -> DeviceMesh:
        """These ranks in one dimension. The meshes that this one was sliced from can then be sliced by `name`."""
        name = name or "_".join(self.mesh_dim_names or ("flat",))
        flat = DeviceMesh(self.device_type, self.mesh.ravel(), mesh_dim_names=(name,))
        flat._parent = self
        mesh: DeviceMesh | None = self
        while mesh is not None:
            taken = name in (mesh.mesh_dim_names or ()) or name in mesh._flattened
            if taken and mesh[name] != flat:
                raise ValueError(f"{mesh!r} already has another dimension named {name!r}. Choose a new name.")
            if not taken:
                mesh._flattened[name] = flat
            mesh = mesh._parent
        return flat

    # These three have their names and arguments from torch. The link follows from the device, so no backend is chosen.
    def _flatten(
        self, mesh_dim_name: str | None = None, backend_override: object = None, *, name: str | None = None
    ) -> DeviceMesh:
        return self.flatten(mesh_dim_name or name)

    def _unflatten(
        self, dim: int | str, mesh_sizes: Sequence[int], mesh_dim_names: Sequence[str], backend_override: object = None
    ) -> DeviceMesh:
        """With one dimension cut into several."""
        at, names = self._dim(dim), self.mesh_dim_names or ("",) * (self.ndim == 1)
        if math.prod(mesh_sizes) != self.shape[at]:
            raise ValueError(f"Dimension {dim!r} of {self!r} cannot be cut into sizes {tuple(mesh_sizes)}.")
        grid = self.mesh.reshape((*self.shape[:at], *mesh_sizes, *self.shape[at + 1 :]))
        mesh = DeviceMesh(self.device_type, grid, mesh_dim_names=(*names[:at], *mesh_dim_names, *names[at + 1 :]))
        mesh._places = self._root()._places
        return mesh

    @staticmethod
    def _concatenate(device_mesh_list: Sequence[DeviceMesh]) -> DeviceMesh:
        """The grid that several parts of one mesh span."""
        return mesh_of_axes([axis for mesh in device_mesh_list for axis in as_mesh(mesh).axes])

    def __enter__(self) -> DeviceMesh:
        """Inside, it is the mesh of the calls that are given none."""
        _entered.meshes += (self,)
        return self

    def __exit__(self, *error: object) -> None:
        _entered.meshes = _entered.meshes[:-1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        ranks = self.mesh.tolist() if self.mesh.size <= 64 else f"<{' x '.join(map(str, self.shape))} ranks>"
        names = f", mesh_dim_names={self.mesh_dim_names}" if self.mesh_dim_names else ""
        return f"DeviceMesh({self.device_type!r}, {ranks}{names})"

    def __deepcopy__(self, memo: object) -> DeviceMesh:
        return self

    def _root(self) -> DeviceMesh:
        return self if self._parent is None else self._parent._root()

    def _key(self) -> tuple[object, ...]:
        return self.device_type, self.shape, self.mesh.tobytes(), self.mesh_dim_names

    def _dim(self, mesh_dim: int | str | None) -> int:
        if mesh_dim is None and self.ndim == 1:
            return 0
        if isinstance(mesh_dim, str) and mesh_dim in (names := self.mesh_dim_names or ()):
            return names.index(mesh_dim)
        if isinstance(mesh_dim, int) and -self.ndim <= mesh_dim < self.ndim:
            return mesh_dim % self.ndim
        if isinstance(mesh_dim, str):
            raise KeyError(f"{self!r} has no dimension named {mesh_dim!r}.")
        raise ValueError(f"Name one of the {self.ndim} dimensions of {self!r}, not {mesh_dim!r}.")

    def _span(self, name: str) -> list[int]:
        if name not in self._flattened:
            return [self._dim(str(name))]
        source = self._flattened[name]._parent
        assert source is not None
        return [dim for part in source.mesh_dim_names or () for dim in self._span(part)]

    def _through_here(self, dims: Sequence[int]) -> Array:
        """The ranks reached from this one by moving along `dims`, with their axes in that order."""
        others = [dim for dim in range(self.ndim) if dim not in dims]
        part: Array = self.mesh.transpose(*others, *dims)[tuple(self._coordinate[dim] for dim in others)]
        return part

    def _make_group(self, dim: int) -> Group:
        name = self.mesh_dim_names[dim] if self.mesh_dim_names else "world"
        return as_native(get_platform().comm.group(self._through_here([dim]).tolist(), self.device_type, name))


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    backend_override: object = None,
) -> DeviceMesh:
    """Arrange all ranks in a grid, the last dimension varying fastest. Every rank must call it.

    `backend_override` is ignored: the link follows from the device.
    """
    if not isinstance(mesh_shape, Sequence) or not all(isinstance(n, int) and n > 0 for n in mesh_shape):
        raise ValueError(f"mesh_shape must be a tuple of positive whole numbers, such as (2, 4), not {mesh_shape!r}.")
    size = get_world_size()
    if not mesh_shape or math.prod(mesh_shape) != size:
        raise ValueError(
            f"A mesh of shape {tuple(mesh_shape)} needs {math.prod(mesh_shape)} ranks, but there are {size}. Change "
            f"the shape, or start the script with `hyper-parallel run --nproc {math.prod(mesh_shape)}`."
        )
    return DeviceMesh(device_type, np.arange(size).reshape(tuple(mesh_shape)), mesh_dim_names=mesh_dim_names)


def as_mesh(mesh: object) -> DeviceMesh:
    """Ours as it is, or the equal of one of torch's. The ranks of a mesh first pass it together."""
    if isinstance(mesh, DeviceMesh):
        return mesh
    if not is_mesh(mesh):
        raise TypeError(f"A mesh must come from hyper_parallel.init_device_mesh or from torch, not be {mesh!r:.80}.")
    given: Any = mesh
    ranks, places = given.mesh.tolist(), given._get_root_mesh().mesh.flatten().tolist()
    key = repr((given.device_type, ranks, given.mesh_dim_names, places))  # torch makes a new object for each slice
    if key not in _adopted:
        _adopted[key] = DeviceMesh(given.device_type, ranks, mesh_dim_names=given.mesh_dim_names)
        _adopted[key]._places = places
        current_world().on_close(_adopted.clear)
    return _adopted[key]


def is_mesh(value: object) -> bool:
    """Whether it is ours or torch's."""
    theirs = sys.modules.get(_TORCH_MESHES)
    return isinstance(value, DeviceMesh) or (theirs is not None and isinstance(value, theirs.DeviceMesh))


def mesh_or_current(mesh: object, caller: str) -> DeviceMesh:
    """None stands for that of the innermost `with mesh:`."""
    if mesh is None:
        theirs = sys.modules.get(_TORCH_MESHES)
        if not (entered := _entered.meshes or (theirs._mesh_resources.mesh_stack if theirs else ())):
            raise TypeError(f"{caller} needs a mesh. Pass one, or call it inside `with mesh:`.")
        mesh = entered[-1]
    if not is_mesh(mesh):
        raise TypeError(f"{caller} takes a mesh from hyper_parallel.init_device_mesh, or torch's, not {mesh!r:.80}.")
    return as_mesh(mesh)


def mesh_of_axes(axes: Sequence[DeviceMesh]) -> DeviceMesh:
    """The grid that 1-D meshes through this rank span."""
    if len(axes) == 1:
        return axes[0]
    root = axes[0]._root()
    # A step along an axis is a step among the places of the mesh that it was sliced from, whatever ranks lie there.
    ranks = root._places
    if not all(rank in ranks for axis in axes for rank in axis.mesh.tolist()):
        ranks = list(range(get_world_size()))
    here = ranks.index(root.get_rank())
    steps = [[ranks.index(rank) - here for rank in axis.mesh.tolist()] for axis in axes]
    places = here + sum(np.ix_(*steps))
    names = [name for axis in axes for name in axis.mesh_dim_names or ()]
    named = len(set(names)) == len(axes)
    return DeviceMesh(root.device_type, np.take(ranks, places, mode="wrap"), mesh_dim_names=names if named else None)


def _checked_names(names: Sequence[str] | None, ndim: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str) or not len(names) == len(set(names)) == ndim:
        raise ValueError(f"mesh_dim_names must be a tuple of {ndim} different names, one a dimension, not {names!r}.")
    return tuple(names)
