"""A device call under way. Its packing and unpacking may run on side streams, and the host never waits.

    caller:   allocate ─┬────────────────────────────────────┬─ use
    "pack":             └─ cast, pack ─┐                     │
    library:                           └─ collective ─┐      │
    "unpack":                                         └─ unpack, scale

Unpacking has a stream of its own, or it would queue behind the packing of the next call, which waits for the caller.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, cast

from hyper_parallel.platform.api import Device, T
from hyper_parallel.platform.common.device_bucket import Job
from hyper_parallel.platform.common.device_driver import Driver
from hyper_parallel.platform.common.streams import fork
from hyper_parallel.transport.api import Wait


@dataclass
class Cargo(Generic[T]):
    """What a call must do and hold. The jobs hold the caller's tensors."""

    buffers: list[T] = field(default_factory=list)
    packing: list[Job] = field(default_factory=list)
    unpacking: list[Job] = field(default_factory=list)
    is_beside: bool = False  # whether the jobs get side streams


class Flight(Generic[T]):
    """If an exception drops it, it leaves a wait in `abandoned`, which holds its buffers until the group calls it."""

    def __init__(
        self,
        driver: Driver[T],
        device: Device[T],
        watch: Callable[[Callable[[], object]], object],
        abandoned: list[Wait],
    ) -> None:
        self._driver, self._device, self._watch, self._abandoned = driver, device, watch, abandoned
        self._home = device.current_stream(driver.device_type)
        self._waits: list[Wait] = []

    def start(self, launch: Callable[[], list[Wait]], finish: Callable[[], list[T]], cargo: Cargo[T]) -> None:
        self._finish, self._cargo = finish, cargo
        if cargo.is_beside and cargo.packing:
            with fork(self._device, self._driver.device_type, "pack"):
                self._launch(launch)
        else:
            self._launch(launch)

    def __call__(self) -> list[T]:
        cargo, device, kind = self._cargo, self._device, self._driver.device_type
        if cargo.is_beside and cargo.unpacking:
            with device.use_stream(side := device.side_stream(kind, "unpack")):
                self._land()
            device.current_stream(kind).wait_event(side.record_event())
        else:
            self._land()
        self._driver.lend(cargo.buffers, self._home)
        finish = self._finish
        del self._finish, self._cargo
        return finish()

    def __del__(self) -> None:
        if waits := self._waits:
            self._abandoned.append(_holding(waits, self._cargo))

    def _launch(self, launch: Callable[[], list[Wait]]) -> None:
        for job in self._cargo.packing:
            job()
        self._waits = cast(list[Wait], self._watch(launch))

    def _land(self) -> None:
        while self._waits:
            self._watch(self._waits[-1])
            self._waits.pop()
        for job in self._cargo.unpacking:
            job()


def _holding(waits: Sequence[Wait], cargo: object) -> Wait:
    def wait(held: object = cargo) -> None:
        for each in waits:
            each()

    return wait
