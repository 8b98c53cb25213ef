"""The role that finds and drives accelerators: their streams, and their generators of random numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from hyper_parallel.platform.api.tensor import T

DEVICE_TYPES = ("cpu", "cuda", "npu")
SHARING = "HYPER_PARALLEL_SHARE_DEVICES"  # set to 1, ranks may outnumber devices


class Event(Protocol):
    """A point in a stream's queue."""

    def query(self) -> bool:
        """Whether all that was queued before it has finished. It does not wait."""

    def synchronize(self) -> None:
        """Return when it has."""


class Stream(Protocol):
    """A queue of work on a device. On the CPU, work has finished when its call returns.

    Freed memory goes back to the stream that allocated it. So hold a tensor that another stream uses until its own
    stream has waited for that use [layout.stream-safe].
    """

    def record_event(self) -> Event: ...

    def wait_event(self, event: Event) -> None:
        """Hold back what is queued here from now on until `event`. The host goes on."""


class OffloadedTensor(Protocol[T]):  # type: ignore[misc]  # the roles share one invariant T
    """A tensor's values in host memory."""

    def prefetch(self) -> None:
        """Start copying them back beside the running computation."""

    def reload(self) -> T:
        """A new tensor on the device, which ops queued from now on may read [layout.stream-safe]."""


class Device(Protocol[T]):
    def available(self) -> list[str]:
        """The device types that work here, the best first. The last is "cpu"."""

    def count(self, device_type: str) -> int:
        """How many this process sees: 1 for the CPU, and 0 for a type that is not available."""

    def name(self, device_type: str) -> str:
        """The model of the current GPU, as its driver gives it. For any other device, its type."""

    def total_memory(self, device_type: str) -> int:
        """The bytes of the current device, or for the CPU of the host. 0 if the framework does not tell."""

    def select(self, device_type: str, local_rank: int) -> None:
        """Make this rank's device the current one, or raise an error that says what is missing."""

    def synchronize(self, device_type: str) -> None:
        """Return when all queued work has finished."""

    def current_stream(self, device_type: str) -> Stream:
        """Where this thread's ops are queued."""

    def side_stream(self, device_type: str, name: str) -> Stream:
        """The stream that this rank keeps under a name, for work that runs beside the computation."""

    def use_stream(self, stream: Stream) -> AbstractContextManager[object]:
        """Inside, it is the current one."""

    def upload(self, tensor: T, device_type: str) -> T:
        """A tensor on this rank's device, in its own layout and with gradients flowing back. The host goes on.

        One that is there already is returned itself.
        """

    def copy_async(self, targets: Sequence[T], sources: Sequence[T]) -> None:
        """Queue copies into contiguous tensors of the same shapes, from any dtype or device.

        The host does not wait if its own tensors are pinned. Leave those alone until an event says that it is done.
        """

    def manual_seed(self, seed: int) -> None:
        """Seed the generators that the framework's own initializers and dropout draw from."""

    def rng_state(self) -> dict[str, bytes]:
        """The state of the default generators, by device type: the host's, and that of an accelerator in use."""

    def set_rng_state(self, state: Mapping[str, bytes]) -> None:
        """Take some or all of what `rng_state` gave."""

    def repeatable_draws(self) -> AbstractContextManager[object]:
        """Inside, random ops that `rng_state` does not cover repeat in a replay [autograd.recompute-invisible]."""

    def seeded_draws(self, seed: int) -> AbstractContextManager[object]:
        """Seed this rank's default generators. Inside, random ops that `rng_state` does not cover follow them too.

        So the framework's own recompute repeats them, if its backward runs inside as well.
        """

    def offload(self, tensor: T) -> OffloadedTensor[T] | None:
        """Start copying an activation to the host, leaving the tensor as it is [layout.no-alias].

        None for a leaf, or for a part of a larger tensor, whose memory would stay in use anyway.
        """
