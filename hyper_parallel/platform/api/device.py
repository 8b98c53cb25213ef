"""The role that finds and drives accelerators, and the generators of random numbers on them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from hyper_parallel.platform.api.tensor import T

DEVICE_TYPES = ("cpu", "cuda", "npu")


class OffloadedTensor(Protocol[T]):  # type: ignore[misc]  # the roles share one invariant T
    """A tensor's values in host memory."""

    def prefetch(self) -> None:
        """Start copying them back beside the running computation."""

    def reload(self) -> T:
        """A new tensor on the device, which ops queued from now on may read [layout.stream-safe]."""


class Device(Protocol[T]):
    def available(self) -> list[str]:
        """The device types that work here, the best first. The last is "cpu"."""

    def select(self, device_type: str, local_rank: int) -> None:
        """Make this rank's device the current one, or raise an error that says what is missing."""

    def synchronize(self, device_type: str) -> None:
        """Return when all queued work has finished."""

    def manual_seed(self, seed: int) -> None:
        """Seed the generators that the framework's own initializers and dropout draw from."""

    def rng_state(self) -> dict[str, bytes]:
        """The state of the default generators, by device type: the host's, and that of an accelerator in use."""

    def set_rng_state(self, state: Mapping[str, bytes]) -> None:
        """Take some or all of what `rng_state` gave."""

    def repeatable_draws(self) -> AbstractContextManager[object]:
        """Inside, random ops that `rng_state` does not cover repeat in a replay [autograd.recompute-invisible]."""

    def offload(self, tensor: T) -> OffloadedTensor[T] | None:
        """Start copying an activation to the host, leaving the tensor as it is [layout.no-alias].

        None for a leaf, or for a part of a larger tensor, whose memory would stay in use anyway.
        """
