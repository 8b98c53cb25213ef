"""The link for accelerator tensors: it keeps the communicators, and sees that a failure leaves no rank hanging."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from hyper_parallel.errors import CommunicationError
from hyper_parallel.platform.api import Device, Group, Memory, Ops, T
from hyper_parallel.platform.common.device_driver import TIMEOUT_MARGIN, Driver
from hyper_parallel.platform.common.device_group import DeviceGroup
from hyper_parallel.transport.world import World

R = TypeVar("R")

GRACE_SECONDS = 10.0  # how long a rank may stay stuck in the library after the ranks have failed


class DeviceLink(Generic[T]):
    def __init__(self, world: World, driver: Driver[T], memory: Memory[T], ops: Ops[T], device: Device[T]) -> None:
        self._world, self._monitor, self._driver = world, world.monitor, driver
        self._memory, self._roles = memory, (memory, ops, device)
        self._communicators: dict[tuple[int, ...], object] = {}
        self._in_library: set[int] = set()
        self._monitor.on_failure(lambda: threading.Thread(target=self._rescue, daemon=True).start())
        everyone, doing = tuple(range(world.size)), f"starting the link for '{driver.device_type}' tensors"
        key = self._assemble(everyone, doing)

        def meet(port: int) -> tuple[str, int]:
            if world.rank == 0:
                self._monitor.publish(f"{key}/store", f"{self._monitor.own_address} {port}")
            host, known_port = self._monitor.fetch(f"{key}/store", doing).split()
            return host, int(known_port)

        driver.start(world, meet)
        world.on_close(self._close)

    def group(self, ranks: tuple[int, ...], name: str) -> Group[T]:
        members = tuple(sorted(ranks))
        if members not in self._communicators:
            self._communicators[members] = self._connect(members)
        communicator = self._communicators[members]
        return DeviceGroup(self._world, ranks, name, self._roles, self._driver, communicator, self._watch)

    def _connect(self, members: tuple[int, ...]) -> object:
        doing = "making a group"
        key = self._assemble(members, doing)

        def connect() -> object:
            communicator = self._driver.communicator(list(members), key, self._monitor.timeout + TIMEOUT_MARGIN)
            # The libraries connect on first use, and need all members for it, which a message would not bring.
            token = self._memory.zeros((1,), "float32", self._driver.device_type)
            self._driver.all_reduce(communicator, [token], "sum")[0]()
            return communicator

        return self._watch(connect, doing, members)

    def _assemble(self, members: tuple[int, ...], doing: str) -> int:
        """Wait for the members on the host, where a missing one can be named. Return a key that they alone share."""
        return abs(self._monitor.barrier(doing, members))

    def _watch(self, call: Callable[[], R], doing: str, peers: Sequence[int]) -> R:
        thread = threading.get_ident()
        self._in_library.add(thread)
        try:
            result = self._monitor.watch(call, doing, peers)
        finally:
            self._in_library.discard(thread)
        self._world.raise_if_failed()  # a collective that was broken off returns as if it had worked
        return result

    def _rescue(self) -> None:
        """A rank that waits for its device is in no code of ours, so it cannot be sent the error.

        Once the device is free again, the rank's next collective raises it. If that cannot be done, end the process.
        """
        drained = threading.Event()

        def drain() -> None:
            with contextlib.suppress(RuntimeError):  # a device that reports an error is not stuck
                self._driver.drain()
            drained.set()

        threading.Thread(target=drain, daemon=True).start()
        threading.Event().wait(GRACE_SECONDS)
        if drained.is_set() and not self._in_library:
            return
        try:
            self._monitor.raise_failure()
        except CommunicationError as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            print(f"rank {self._world.rank} is stuck on its device, so it exits.", file=sys.stderr, flush=True)
        finally:
            os._exit(1)

    def _close(self) -> None:
        if not self._monitor.failure:  # otherwise it would wait for collectives that never end
            self._driver.close()
