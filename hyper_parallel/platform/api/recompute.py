"""The role that runs a forward again in backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from hyper_parallel.platform.api.tensor import Module, T


class Parked(Protocol[T]):  # type: ignore[misc]  # the roles share one invariant T
    """A tensor's values in host memory."""

    def prefetch(self) -> None:
        """Start copying them back beside the running computation."""

    def fetch(self) -> T:
        """A new tensor on the device, which ops queued from now on may read [layout.stream-safe]."""


class Recompute(Protocol[T]):
    def conditions(self, module: Module) -> Callable[[], AbstractContextManager[object]]:
        """Notes the mixed-precision state. The result, entered in backward, records ops under that state."""

    def random_state(self) -> Any:
        """The state of the default generators, of the host and of this rank's device."""

    def set_random_state(self, state: Any) -> None: ...

    def repeatable_draws(self) -> AbstractContextManager[object]:
        """Inside, random ops that `random_state` does not cover repeat in a replay [autograd.recompute-invisible]."""

    def state_tables(self, module: Module) -> Sequence[dict[str, T | None]]:
        """The live tables in which a module keeps state such as running statistics."""

    def stand_in(self, tensor: T, requires_grad: bool) -> T:
        """A tensor over the same memory that ops treat as an activation, with no link to the original's graph."""

    def before_backward(self, tensor: T, callback: Callable[[], None]) -> None:
        """Call back each time backward reaches the op that made `tensor`. Does nothing if no recorded op did."""

    def park(self, tensor: T) -> Parked[T] | None:
        """Start copying an activation to the host, leaving the tensor as it is [layout.no-alias].

        None for a leaf, or for a part of a larger tensor, whose memory would stay in use anyway.
        """

    def uncompiled(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` out of sight of the framework's compiler, but not of its profilers."""
