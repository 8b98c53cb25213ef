"""The differentiable collectives, written once over `comm` and `autograd`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, cast

from hyper_parallel.platform.api.autograd import Autograd
from hyper_parallel.platform.api.comm import Comm, Group
from hyper_parallel.platform.api.memory import Memory
from hyper_parallel.platform.api.ops import Ops
from hyper_parallel.platform.api.tensor import T


class DifferentiableCollectives(Protocol[T]):
    """For each of them backward is the exact adjoint [autograd.adjoint], and what reaches the group is contiguous
    [layout.forward-contiguous] [layout.backward-contiguous].

    `group` comes from `DeviceMesh.get_group`, or is a torch.distributed group, or None for all ranks.
    """

    ops: Ops[T]
    memory: Memory[T]
    autograd: Autograd[T]
    comm: Comm[T]

    def differentiable_all_gather_concat(
        self, data: T, group: object, concat_size: int, concat_dim: int, rank_list: Sequence[int] | None = None
    ) -> T:
        """Concatenate the `concat_size` ranks' tensors, in the group's order or that of `rank_list` (global ranks)."""
        moves = _Moves(self, data, group)
        dim = _checked_dim(data, concat_dim, "concat_dim")
        ranks = moves.group.ranks
        if concat_size != len(ranks):
            raise ValueError(f"concat_size is {concat_size} but the group has {len(ranks)} ranks. Pass its size.")
        if rank_list is not None and sorted(rank_list) != sorted(ranks):
            raise ValueError(f"rank_list {list(rank_list)} must list each of the group's ranks {list(ranks)} once.")
        order = [ranks.index(rank) for rank in (ranks if rank_list is None else rank_list)]
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return moves.record(data, lambda x: moves.gather(x, dim, order), lambda g: moves.scatter(g, dim, inverse))

    def differentiable_all_reduce(self, data: T, group: object, op: str = "sum") -> T:
        """The "sum" or "avg" over the group."""
        moves = _Moves(self, data, group, op)
        return moves.record(data, moves.reduce, moves.reduce)

    def differentiable_reduce_scatter(self, data: T, group: object, scatter_dim: int = 0, op: str = "sum") -> T:
        """This rank's equal part, along `scatter_dim`, of the "sum" or "avg" over the group."""
        moves = _Moves(self, data, group, op)
        dim = _checked_dim(data, scatter_dim, "scatter_dim", parts=moves.group.size)
        order = list(range(moves.group.size))
        return moves.record(data, lambda x: moves.scatter(x, dim, order), lambda g: moves.gather(g, dim, order))

    def differentiable_all_to_all(
        self,
        data: T,
        group: object,
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        input_split_sizes: Sequence[int] | None = None,
        output_split_sizes: Sequence[int] | None = None,
    ) -> T:
        """Send each rank a part along `split_dim`, and concatenate the parts received along `concat_dim`.

        Parts are equal unless both lists of sizes are given, which needs `split_dim == concat_dim`.
        """
        moves = _Moves(self, data, group)
        join = _checked_dim(data, concat_dim, "concat_dim")
        if input_split_sizes is None and output_split_sizes is None:
            split = _checked_dim(data, split_dim, "split_dim", parts=moves.group.size)
            return moves.record(data, lambda x: moves.swap(x, split, join), lambda g: moves.swap(g, join, split))
        if (
            input_split_sizes is None
            or output_split_sizes is None
            or _checked_dim(data, split_dim, "split_dim") != join
        ):
            raise ValueError("Uneven parts need input_split_sizes, output_split_sizes and split_dim == concat_dim.")
        sent, received = list(input_split_sizes), list(output_split_sizes)
        return moves.record(
            data, lambda x: moves.deal(x, join, sent, received), lambda g: moves.deal(g, join, received, sent)
        )


class _LinearMap(Generic[T]):
    def __init__(self, apply: Callable[[T], T], adjoint: Callable[[T], T]) -> None:
        self._apply, self._adjoint = apply, adjoint

    def forward(self, *inputs: T) -> Sequence[T]:
        return (self._apply(inputs[0]),)

    def backward(self, *grads: T | None) -> Sequence[T | None]:
        return (None if grads[0] is None else self._adjoint(grads[0]),)


class _Moves(Generic[T]):
    """Plain collectives along any dim."""

    def __init__(self, platform: DifferentiableCollectives[T], data: T, group: object, op: str = "sum") -> None:
        if not platform.memory.is_tensor(data):
            raise TypeError(
                f"Expected a tensor of the platform's framework, not {type(data).__module__}.{type(data).__name__}."
            )
        if op not in ("sum", "avg"):
            raise ValueError(f"op must be 'sum' or 'avg', not {op!r}: other reductions have no adjoint.")
        self._ops, self._memory, self._autograd = platform.ops, platform.memory, platform.autograd
        self.group = _as_group(platform.comm, group, platform.memory.device_of(data))
        self._scale = 1 / self.group.size if op == "avg" else 1.0

    def record(self, data: T, apply: Callable[[T], T], adjoint: Callable[[T], T]) -> T:
        # A group of one hands back its input, and the caller may write to the result.
        fresh = apply if self.group.size > 1 else lambda x: self._memory.copy(apply(x))
        return self._autograd.apply(_LinearMap(fresh, adjoint), [data])[0]

    def gather(self, piece: T, dim: int, order: list[int]) -> T:
        shape = (self.group.size * piece.shape[0], *piece.shape[1:])
        (rows,) = self.group.all_gather([self._memory.contiguous(piece)], [shape], "all-gathering a tensor")()
        rows = self._rejoin(rows, 0, dim, order)
        return rows if self._scale == 1.0 else cast(T, rows * self._scale)

    def scatter(self, whole: T, dim: int, order: list[int]) -> T:
        rows = self._memory.contiguous(self._rejoin(whole, dim, 0, order))
        shape = (rows.shape[0] // self.group.size, *rows.shape[1:])
        return self.group.reduce_scatter([rows], [shape], "reduce-scattering a tensor", scale=self._scale)()[0]

    def reduce(self, tensor: T) -> T:
        tensor = self._memory.contiguous(tensor)
        return self.group.all_reduce([tensor], "all-reducing a tensor", scale=self._scale)()[0]

    def swap(self, tensor: T, split: int, join: int) -> T:
        order = list(range(self.group.size))
        rows = self._rejoin(tensor, split, 0, order)
        counts = [rows.shape[0] // self.group.size] * self.group.size
        return self._rejoin(self.deal(rows, 0, counts, counts), 0, join, order)

    def deal(self, tensor: T, dim: int, sent: list[int], received: list[int]) -> T:
        rows = self._memory.contiguous(self._ops.transpose(tensor, 0, dim) if dim else tensor)
        (rows,) = self.group.all_to_all(rows, sent, received, "exchanging a tensor all-to-all")()
        return self._memory.copy(self._ops.transpose(rows, 0, dim)) if dim else rows

    def _rejoin(self, tensor: T, split: int, join: int, order: list[int]) -> T:
        """Cut into one part per rank along `split`, and concatenate them in `order` along `join`."""
        if split == join and order == sorted(order):
            return tensor
        length = tensor.shape[split] // len(order)
        return self._ops.cat([self._ops.narrow(tensor, split, i * length, length) for i in order], join)


def _as_group(comm: Comm[T], group: object, device_type: str) -> Group[T]:
    if hasattr(group, "device_type") and hasattr(group, "all_gather"):
        return cast("Group[T]", group)
    if group is None:
        return comm.group(None, device_type)
    if "torch.distributed" in sys.modules:
        from hyper_parallel.transport.gloo import ranks_of

        if ranks := ranks_of(group):
            return comm.group(ranks, device_type)
    raise TypeError(f"{group!r} is not a group. Pass mesh.get_group(name), or None for all ranks.")


def _checked_dim(data: T, dim: int, name: str, parts: int = 1) -> int:
    shape = tuple(data.shape)
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{name}={dim} is out of range for a tensor of shape {shape}.")
    if shape[dim] % parts:
        raise ValueError(f"{name}={dim} of shape {shape} does not divide among {parts} ranks. Pad it first.")
    return dim % len(shape)
