"""Picks the link for each device type, and keeps the groups of the current world."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Generic, cast

from hyper_parallel.platform.api import DEVICE_TYPES, Comm, Device, Group, Link, Memory, Ops, T
from hyper_parallel.platform.common.group import SoloGroup
from hyper_parallel.platform.common.host_link import HostLink
from hyper_parallel.platform.common.staged_group import StagedLink
from hyper_parallel.platform.common.traced_group import TracedGroup
from hyper_parallel.transport.world import World

_NATIVE = "as_native_group"


class RoutedComm(Generic[T]):
    def __init__(
        self,
        memory: Memory[T],
        ops: Ops[T],
        device: Device[T],
        device_link: Callable[[World, str], Link[T]],
        native_group: Callable[[Group[T], World], Group[T]] | None = None,
    ) -> None:
        """`native_group` is for `as_native`."""
        self._native_group = native_group
        self._memory, self._ops, self._device, self._device_link = memory, ops, device, device_link
        self._start_world: Callable[[], World] | None = None
        self._world: World | None = None
        self._links: dict[str, Link[T]] = {}
        self._groups: dict[tuple[tuple[int, ...], str, str], Group[T]] = {}

    def open(self, start_world: Callable[[], World]) -> None:
        self._start_world = start_world

    def group(self, ranks: Sequence[int] | None, device_type: str, name: str = "world") -> Group[T]:
        world = self._current_world()
        members = tuple(range(world.size) if ranks is None else ranks)
        key = members, device_type, name
        if key not in self._groups:
            if world.rank not in members or len(set(members) & set(range(world.size))) != len(members):
                raise ValueError(
                    f"A group needs distinct ranks below {world.size}, this rank ({world.rank}) among them, "
                    f"not {list(members)}."
                )
            self.attach(device_type)
            group = (
                self._links[device_type].group(members, name)
                if len(members) > 1
                else SoloGroup(world, name, device_type, self._memory, self._ops, self._device)
            )
            if world.tracer:
                group = cast(Group[T], TracedGroup(group, name, world.tracer, world.bytes_sent))
            if self._native_group:
                vars(group).setdefault(_NATIVE, cache(partial(self._native_group, group, world)))
            self._groups[key] = group
        return self._groups[key]

    def attach(self, device_type: str, link: Link[T] | None = None) -> None:
        if device_type not in DEVICE_TYPES:
            raise ValueError(f"Unknown device type {device_type!r}. Use one of {', '.join(DEVICE_TYPES)}.")
        world = self._current_world()
        if link is not None:
            self._links[device_type] = link
            self._groups.clear()
        elif device_type not in self._links:
            select_device(self._device, device_type, world)
            if world.size > 1:
                self._links[device_type] = self._start_link(world, device_type)

    def _start_link(self, world: World, device_type: str) -> Link[T]:
        if device_type == "cpu":
            return HostLink(world, self._memory, self._ops)
        if not world.shares_devices:
            return self._device_link(world, device_type)
        self.attach("cpu")
        return StagedLink(world, device_type, self._memory, self._ops, self._links["cpu"])

    def _current_world(self) -> World:
        if self._world is None:
            assert self._start_world, "importing hyper_parallel sets this"
            self._world = self._start_world()
            self._world.on_close(self._forget_world)
        return self._world

    def _forget_world(self) -> None:
        self._world = None
        self._links.clear()
        self._groups.clear()


def as_native(group: Group[T]) -> Group[T]:
    """The same group, in a form that the framework's own collectives take too where there is one."""
    return cast("Group[T]", getattr(group, _NATIVE, lambda: group)())


def select_device(device: Device[T], device_type: str, world: World) -> None:
    count = device.count(device_type) if world.shares_devices else 0
    device.select(device_type, world.local_rank % count if count else world.local_rank)


def as_group(comm: Comm[T], group: object, device_type: str) -> Group[T]:
    if hasattr(group, "device_type") and hasattr(group, "all_gather"):
        return cast("Group[T]", group)
    if group is None:
        return comm.group(None, device_type)
    return comm.group(group_ranks(group), device_type)


def group_ranks(group: object) -> list[int]:
    """The global ranks of a group of ours or of torch.distributed."""
    if hasattr(group, "device_type") and hasattr(group, "all_gather"):
        return list(cast(Group, group).ranks)
    if "torch.distributed" in sys.modules:
        from hyper_parallel.transport.gloo import ranks_of

        if ranks := ranks_of(group):
            return ranks
    raise TypeError(f"{group!r} is not a group. Pass mesh.get_group(name), or None for all ranks.")
