"""Makes the groups of CPU tensors."""

from __future__ import annotations

from collections import Counter
from typing import Generic

from hyper_parallel.platform.api import Group, Memory, Ops, T
from hyper_parallel.platform.common.host_group import HostGroup
from hyper_parallel.platform.common.shmem_group import ShmemGroup
from hyper_parallel.transport.shm import ShmTransport
from hyper_parallel.transport.world import World


class HostLink(Generic[T]):
    def __init__(self, world: World, memory: Memory[T], ops: Ops[T]) -> None:
        self._world, self._roles = world, (memory, ops)
        self._messages: Counter[tuple[int, int]] = Counter()
        self._transport = world.transport()

    def group(self, ranks: tuple[int, ...], name: str) -> Group[T]:
        if isinstance(self._transport, ShmTransport) and (slots := self._transport.slots(ranks)):
            return ShmemGroup(self._world, ranks, name, *self._roles, self._messages, slots)
        return HostGroup(self._world, ranks, name, *self._roles, self._messages)
