"""The group of one rank, so that no caller needs a branch for it [leaf.size-one]."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import cast

from hyper_parallel.platform.api import Incoming, Memory, Ops, Shape, T
from hyper_parallel.platform.common.group_base import GroupBase
from hyper_parallel.transport.arrays import ReduceOp
from hyper_parallel.transport.world import World


class SoloGroup(GroupBase[T]):
    def __init__(
        self, world: World, ranks: tuple[int, ...], name: str, device_type: str, memory: Memory[T], ops: Ops[T]
    ) -> None:
        super().__init__(world, ranks, name, device_type, memory)
        self._ops = ops

    def all_gather(self, pieces: Sequence[T], shapes: Sequence[Shape], doing: str) -> Callable[[], list[T]]:
        self._check_inputs(pieces, doing)
        return [self._memory.alias(piece, shape) for piece, shape in zip(pieces, shapes)].copy

    def reduce_scatter(
        self, wholes: Sequence[T], shapes: Sequence[Shape], doing: str, op: ReduceOp = "sum", scale: float = 1.0
    ) -> Callable[[], list[T]]:
        wholes = self.all_reduce(wholes, doing, op, scale)()
        return [whole if whole.shape == shape else self._fit(whole, shape) for whole, shape in zip(wholes, shapes)].copy

    def all_reduce(
        self, tensors: Sequence[T], doing: str, op: ReduceOp = "sum", scale: float = 1.0
    ) -> Callable[[], list[T]]:
        self._check_inputs(tensors, doing)
        return [tensor if scale == 1.0 else self._scaled(tensor, scale) for tensor in tensors].copy

    def broadcast(self, tensors: Sequence[T], source: int, doing: str) -> Callable[[], list[T]]:
        self._check_peers([source], may_be_self=True)
        return self.all_reduce(tensors, doing)

    def all_to_all(
        self, tensor: T, send_rows: Sequence[int], receive_rows: Sequence[int], doing: str
    ) -> Callable[[], list[T]]:
        self._check_rows(tensor.shape, send_rows, receive_rows)
        return self.all_reduce([tensor], doing)

    def exchange(
        self, sends: Sequence[tuple[int, T]], receives: Sequence[Incoming], doing: str
    ) -> Callable[[], list[T]]:
        self._check_peers([*(peer for peer, _ in sends), *(expected.source for expected in receives)])
        return list

    def barrier(self, doing: str) -> None:
        pass

    def note(self, doing: str) -> None:
        pass

    def _scaled(self, tensor: T, scale: float) -> T:
        dtype = self._memory.dtype_name(tensor)
        wide = self._ops.cast(self._memory.alias(tensor), "float32" if dtype == "bfloat16" else dtype)
        return self._ops.cast(cast(T, wide * scale), dtype)

    def _fit(self, whole: T, shape: Shape) -> T:
        self._check_pieces([math.prod(shape)], [math.prod(whole.shape)], "reduce-scattering")
        piece = self._memory.zeros(shape, self._memory.dtype_name(whole), self.device_type)
        self._memory.write(piece, whole)
        return piece
