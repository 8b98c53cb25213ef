"""The role that finds and drives accelerators."""

from __future__ import annotations

from typing import Protocol

DEVICE_TYPES = ("cpu", "cuda", "npu")


class Device(Protocol):
    def available(self) -> list[str]:
        """The device types that work here, the best first. The last is "cpu"."""

    def select(self, device_type: str, local_rank: int) -> None:
        """Make this rank's device the current one, or raise an error that says what is missing."""

    def synchronize(self, device_type: str) -> None:
        """Return when all queued work has finished."""
