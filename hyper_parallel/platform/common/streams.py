"""Work beside the computation: a side stream forks from the current one, and joins it again.

Buffers are allocated before the fork and held until the join. So all come from one stream's pool, and are reused as
soon as they are freed; `record_stream` would hold them for as long as the host happens to run ahead.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Generic

from hyper_parallel.platform.api import Device, T
from hyper_parallel.platform.api.device import Event


class HostStream:
    """The CPU's one stream, and each of its events."""

    def record_event(self) -> Event:
        return self

    def wait_event(self, event: Event) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


HOST_STREAM = HostStream()


def fork(device: Device[T], device_type: str, name: str) -> AbstractContextManager[object]:
    """Inside, ops go to a side stream, after all that the current one has been given."""
    side = device.side_stream(device_type, name)
    side.wait_event(device.current_stream(device_type).record_event())
    return device.use_stream(side)


class SideCopy(Generic[T]):
    """Copies under way on a side stream."""

    def __init__(self, device: Device[T], device_type: str, name: str, targets: list[T], sources: Sequence[T]) -> None:
        self._home, self._targets, self._sources = device.current_stream(device_type), targets, list(sources)
        with fork(device, device_type, name):
            try:
                device.copy_async(targets, sources)
            finally:
                self.done = device.current_stream(device_type).record_event()

    def join(self) -> list[T]:
        """The targets, for ops that are queued from now on. The host must wait for `done` to read them."""
        if self._sources:
            self._home.wait_event(self.done)
            self._sources = []
        return self._targets

    __del__ = join
