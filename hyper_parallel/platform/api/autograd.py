"""The role that drives the framework's own autograd."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from hyper_parallel.platform.api.tensor import T


class Node(Protocol[T]):
    """One custom step in the graph. Neither method is recorded.

    The graph owns the node, so a node that holds its own outputs is never freed.
    """

    def forward(self, *inputs: T) -> Sequence[T]:
        """Return new tensor objects, not the inputs themselves."""

    def backward(self, *grads: T | None) -> Sequence[T | None]:
        """Take one gradient per output, None for an unused one, and return one per input.

        MindSpore does not run a node all of whose gradients are None.
        """


class Autograd(Protocol[T]):
    def apply(self, node: Node[T], inputs: Sequence[T], constant: Collection[int] = ()) -> Sequence[T]:
        """Run a node and record it. The outputs at the `constant` positions do not require gradients."""

    def no_grad(self) -> AbstractContextManager[object]: ...

    def is_recording(self) -> bool:
        """Whether an op on a parameter would be recorded now."""

    def requires_grad(self, tensor: T) -> bool: ...

    def value_and_grad(self, function: Callable[[], T], leaves: Sequence[T]) -> tuple[T, list[T | None]]:
        """A scalar and its gradients. An unused leaf gets None or zeros. Nothing is stored on the leaves."""

    def backward_id(self) -> int | None:
        """Identifies the backward pass that is running on this thread, if one is."""

    def after_backward(self, callback: Callable[[], None]) -> None:
        """Call back when the running backward pass has ended without an error."""

    def swap_saved(self, swap: Callable[[T], Callable[[], T] | None]) -> AbstractContextManager[object]:
        """Inside, `swap` sees each tensor saved for backward, and may return a function that brings it back later.

        Other tensors are kept as usual, with the usual check against in-place changes. It hides any saved-tensor
        hook outside it, such as a recompute's: ask `is_swapping` first [autograd.recompute-invisible].
        """

    def is_swapping(self) -> bool:
        """Whether any saved-tensor hook, ours or the user's, is active."""

    def untraced(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` out of sight of the framework's compiler and dispatch modes."""
