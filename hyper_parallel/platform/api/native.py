"""The role that lets compiled kernels work on the framework's tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol

from hyper_parallel.platform.api.tensor import T


class Kernel(Protocol[T]):
    """One fused op. It holds no tensor itself, so sharding and recompute can free what it saves."""

    def forward(self, *inputs: T) -> T:
        """A new tensor. Backward gets the inputs again, unless `saves` leaves some out."""

    def saves(self, inputs: Sequence[T]) -> Sequence[T]: ...

    def backward(self, grad: T, saved: Sequence[T], needed: Sequence[bool]) -> Sequence[T | None]:
        """One gradient per input. Those that are not `needed` may be None."""


class Native(Protocol[T]):
    @property
    def slow_on_host(self) -> Collection[str]:
        """The members of `Ops` that a one-thread kernel beats on this framework's CPU."""

    def is_plain(self, tensors: Sequence[T], dtype: str) -> bool:
        """Whether all are ordinary CPU tensors of this dtype with elements, and no cast or compiler is at work."""

    def address(self, tensor: T) -> int:
        """Of a CPU tensor's first element, after its pending ops [layout.stream-safe]."""

    def strides(self, tensor: T) -> Sequence[int]:
        """In elements."""

    def mark_changed(self, tensors: Sequence[T]) -> None:
        """Tell the framework's check against in-place changes, where it can be told, of a write to raw memory."""

    def apply(self, kernel: Kernel[T], inputs: Sequence[T]) -> T:
        """Run a kernel and record it. What it saves passes through the saved-tensor hooks."""
