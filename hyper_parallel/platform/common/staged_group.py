"""Groups for ranks that share a device, which NCCL and HCCL refuse: tensors go through the host and its transport.

Every call waits for the device, so this is for checking a layout and not for speed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic

from hyper_parallel.platform.api import Group, Incoming, Link, Memory, Ops, Shape, T
from hyper_parallel.platform.common.group import GroupBase
from hyper_parallel.transport.arrays import ReduceOp
from hyper_parallel.transport.world import World


class StagedLink(Generic[T]):
    def __init__(self, world: World, device_type: str, memory: Memory[T], ops: Ops[T], hosts: Link[T]) -> None:
        self._world, self._device_type, self._roles, self._hosts = world, device_type, (memory, ops), hosts

    def group(self, ranks: tuple[int, ...], name: str) -> Group[T]:
        return StagedGroup(self._world, name, self._device_type, *self._roles, self._hosts.group(ranks, name))


class StagedGroup(GroupBase[T]):
    def __init__(
        self, world: World, name: str, device_type: str, memory: Memory[T], ops: Ops[T], hosts: Group[T]
    ) -> None:
        super().__init__(world, hosts.ranks, name, device_type, memory, ops)
        self._hosts, self.queues_messages = hosts, hosts.queues_messages

    def all_gather(
        self, pieces: Sequence[T], shapes: Sequence[Shape], doing: str, dtypes: Sequence[str] = ()
    ) -> Callable[[], list[T]]:
        return self._up(self._hosts.all_gather(self._down(pieces, doing, or_host=bool(dtypes)), shapes, doing, dtypes))

    def reduce_scatter(
        self,
        wholes: Sequence[T],
        shapes: Sequence[Shape],
        doing: str,
        op: ReduceOp = "sum",
        scale: float = 1.0,
        dtypes: Sequence[str] = (),
        result_dtypes: Sequence[str] = (),
    ) -> Callable[[], list[T]]:
        wholes = self._down(wholes, doing)
        return self._up(self._hosts.reduce_scatter(wholes, shapes, doing, op, scale, dtypes, result_dtypes))

    def all_reduce(
        self, tensors: Sequence[T], doing: str, op: ReduceOp = "sum", scale: float = 1.0
    ) -> Callable[[], list[T]]:
        return self._up(self._hosts.all_reduce(self._down(self._terms(tensors, op, scale), doing), doing, op, scale))

    def broadcast(self, tensors: Sequence[T], source: int, doing: str) -> Callable[[], list[T]]:
        return self._up(self._hosts.broadcast(self._down(tensors, doing), source, doing))

    def all_to_all(
        self, tensor: T, send_rows: Sequence[int], receive_rows: Sequence[int], doing: str
    ) -> Callable[[], list[T]]:
        return self._up(self._hosts.all_to_all(self._down([tensor], doing)[0], send_rows, receive_rows, doing))

    def exchange(
        self, sends: Sequence[tuple[int, T]], receives: Sequence[Incoming], doing: str
    ) -> Callable[[], list[T]]:
        tensors = self._down([tensor for _, tensor in sends], doing)
        return self._up(self._hosts.exchange([(peer, t) for (peer, _), t in zip(sends, tensors)], receives, doing))

    def barrier(self, doing: str) -> None:
        self._hosts.barrier(doing)

    def note(self, doing: str) -> None:
        self._hosts.note(doing)

    def _down(self, tensors: Sequence[T], doing: str, *, or_host: bool = False) -> list[T]:
        self._check_inputs(tensors, doing, or_host=or_host)
        return [self._memory.copy(tensor, "cpu") for tensor in tensors]

    def _up(self, wait: Callable[[], list[T]]) -> Callable[[], list[T]]:
        return lambda: [self._memory.copy(tensor, self.device_type) for tensor in wait()]
