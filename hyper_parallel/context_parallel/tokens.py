"""Which tokens of a sequence each rank holds, and moves between two such arrangements."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from hyper_parallel.dtensor.mesh import DeviceMesh, as_mesh, is_mesh
from hyper_parallel.dtensor.placements import Replicate, Shard, checked_placement
from hyper_parallel.dtensor.redistribute import redistribute_along
from hyper_parallel.platform import Group, Tensor, memory, ops
from hyper_parallel.platform.common import collectives
from hyper_parallel.platform.common.collectives import LinearMap, even_ranges, filled_ranges, ranges_of
from hyper_parallel.platform.common.lengths import mark_cut, ranges_in
from hyper_parallel.transport.arrays import Array


@dataclass(frozen=True)
class Arrangement:
    """For each rank, the runs of positions that it holds, in ascending order."""

    runs: tuple[tuple[range, ...], ...]

    @staticmethod
    def of(length: int, size: int, balanced: bool) -> Arrangement:
        """Balanced, each rank has an early and a late run, so that under a causal mask all see as many keys."""
        if length < size:
            raise ValueError(f"A sequence of {length} tokens is too short to cut among {size} ranks. Pad it.")
        if not balanced or size == 1:
            return Arrangement(tuple((run,) for run in filled_ranges(length, size)))
        runs = even_ranges(length, 2 * size)
        return Arrangement(tuple(tuple(run for run in (runs[i], runs[-1 - i]) if run) for i in range(size)))

    @staticmethod
    def found(group: Group, shape: tuple[int, ...], dim: int, balanced: bool, label: str) -> Arrangement:
        """The one that the ranks' tensors are in. Plain runs may have any lengths."""
        slots = ranges_in(group, shape, dim, f"finding the sequence length of {label}")
        result = Arrangement.of(slots[-1].stop, group.size, True) if balanced else Arrangement(tuple(zip(slots)))
        if result.slots != slots or not all(slots):
            raise ValueError(
                f"The ranks hold {list(map(len, slots))} tokens of {label}. Cut the sequence with "
                f"shard_sequence(..., balanced={balanced})."
            )
        return result

    @functools.cached_property
    def slots(self) -> tuple[range, ...]:
        """Where each rank's tokens lie once all are joined in the order of the ranks."""
        return ranges_of([sum(map(len, runs)) for runs in self.runs])

    @property
    def length(self) -> int:
        return self.slots[-1].stop

    @functools.cached_property
    def order(self) -> Array:
        """The position of each token, once all are joined in the order of the ranks."""
        return np.concatenate([np.arange(run.start, run.stop, dtype=np.int64) for runs in self.runs for run in runs])

    def positions(self, index: int) -> Array:
        return self.order[self.slots[index].start : self.slots[index].stop]

    def in_position_order(self, joined: Tensor, dim: int) -> Tensor:
        return joined if self._is_plain else _select(joined, dim, _inverse(self))

    def in_rank_order(self, whole: Tensor, dim: int) -> Tensor:
        return whole if self._is_plain else _select(whole, dim, self.order)

    @property
    def _is_plain(self) -> bool:
        return self.runs == tuple(zip(self.slots))


def rearranging(group: Group, dim: int, source: Arrangement, target: Arrangement, doing: str) -> LinearMap:
    """One all-to-all each way."""
    return LinearMap(
        lambda x: _deal(x, group, dim, source, target, doing), lambda g: _deal(g, group, dim, target, source, doing)
    )


def _deal(tensor: Tensor, group: Group, dim: int, source: Arrangement, target: Arrangement, doing: str) -> Tensor:
    leaving, sent, received, arriving = _dealing(source, target, group.index, memory.device_of(tensor))
    rows = ops.index_select(ops.transpose(memory.alias(tensor), 0, dim), 0, leaving)
    rows = collectives.all_to_all_rows(rows, group, 0, sent, received, doing)
    return memory.contiguous(ops.transpose(ops.index_select(rows, 0, arriving), 0, dim))


# Every layer needs the same indices, so they are sorted once.
@functools.lru_cache(16)
def _dealing(
    source: Arrangement, target: Arrangement, index: int, device: str
) -> tuple[Tensor, list[int], list[int], Tensor]:
    """The order in which a rank's tokens leave, how many go to and come from each rank, and where those belong."""
    takers, givers = _holders(target)[source.positions(index)], _holders(source)[target.positions(index)]
    sent, received = (np.bincount(ranks, minlength=len(source.runs)).tolist() for ranks in (takers, givers))
    leaving, arriving = np.argsort(takers, kind="stable"), np.argsort(np.argsort(givers, kind="stable"))
    return memory.from_numpy(leaving, device), sent, received, memory.from_numpy(arriving, device)


@functools.lru_cache(16)
def _inverse(held: Arrangement) -> Array:
    return np.argsort(held.order)


def _holders(arrangement: Arrangement) -> Array:
    """For each position, the index of its rank."""
    holders = np.empty(arrangement.length, np.int64)
    holders[arrangement.order] = np.repeat(np.arange(len(arrangement.slots)), list(map(len, arrangement.slots)))
    return holders


def _select(tensor: Tensor, dim: int, indices: Array) -> Tensor:
    return ops.index_select(tensor, dim, memory.from_numpy(indices, memory.device_of(tensor)))


def shard_sequence(tensor: Tensor, device_mesh: DeviceMesh, dim: int = 1, *, balanced: bool = False) -> Tensor:
    """This rank's tokens of a whole sequence. Cut ids, positions, masks and the already shifted labels alike.

    `balanced` must be what `ContextParallel` was given as `balanced_inputs`.
    """
    dim, group = _checked(tensor, device_mesh, dim, "shard_sequence")
    held = Arrangement.of(tensor.shape[dim], group.size, balanced)
    return mark_cut(_select(tensor, dim, held.positions(group.index)), group, held.slots)


def gather_sequence(tensor: Tensor, device_mesh: DeviceMesh, dim: int = 1, *, balanced: bool = False) -> Tensor:
    """The whole sequence in order, on every rank. Backward hands each rank the gradient of its own tokens."""
    dim, group = _checked(tensor, device_mesh, dim, "gather_sequence")
    held = Arrangement.found(group, tensor.shape, dim, balanced, "a tensor")
    joined = redistribute_along(group, Shard(dim), Replicate(), held.slots, doing="gathering a sequence")(tensor)
    return held.in_position_order(joined, dim)


def _checked(tensor: Tensor, mesh: DeviceMesh, dim: int, name: str) -> tuple[int, Group]:
    if not memory.is_tensor(tensor):
        raise TypeError(f"{name} takes a plain tensor of this process's framework, not {type(tensor).__name__}.")
    if not is_mesh(mesh) or mesh.ndim != 1:
        raise ValueError(f'{name} takes a 1-D mesh, such as mesh["cp"], not {mesh!r}.')
    checked_placement(Shard(dim), tensor.ndim)
    return dim % tensor.ndim, as_mesh(mesh).get_group()
