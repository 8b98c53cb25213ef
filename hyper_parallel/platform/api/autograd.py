"""The role that drives the framework's own autograd."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Generic, Protocol

from hyper_parallel.platform.api.tensor import Module, P, R, T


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


class SavingNode(Generic[T]):
    """A node whose backward needs tensors from its forward, which leaves them in `saved`.

    The framework holds them in between, so recompute, resharding and backward free them as they do its own. Backward
    finds them in `saved` again, and gets zeros for an unused output. It may give None where `needed` is false.
    """

    saved: Sequence[T] = ()
    needed: Sequence[bool] = ()  # for each input
    runs_last = False  # a wish: that backward comes to it only when nothing else is ready
    records_backward = False  # whether backward, when it is itself recorded, gives a true second derivative


class Autograd(Protocol[T]):
    """Backward gives the same gradients, however it is driven [autograd.complete]."""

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

    def untraced(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `function` out of sight of the framework's compiler and dispatch modes."""

    def uncompiled(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `function` out of sight of the framework's compiler, but not of its profilers and dispatch modes."""

    def compiled(self, function: Callable[P, R], backend: str) -> Callable[P, R] | None:
        """The function under the framework's compiler, or None if that cannot take gathered weights.

        It compiles at the first call, and leaves out what `uncompiled` calls. An unknown backend is a `ValueError`.
        """

    def uncompilable(self, function: Callable[P, R]) -> Callable[P, R]:
        """The function, as `uncompiled` calls it. A compiled caller then traces nothing on the way to it."""

    def autocast_state(self, module: Module) -> Callable[[], AbstractContextManager[object]]:
        """Notes the mixed-precision state. The result, entered in backward, records ops under that state."""

    def stand_in(self, tensor: T, requires_grad: bool) -> T:
        """A tensor over the same memory that ops treat as an activation, with no link to the original's graph."""

    def before_backward(self, tensor: T, callback: Callable[[], None]) -> None:
        """Call back each time backward reaches the op that made `tensor`. Does nothing if no recorded op did."""

    def record(self) -> AbstractContextManager[object]:
        """Inside, ops are recorded, and their graph outlives the block. Many may be alive, and run in any order."""

    def backward(self, outputs: Sequence[T], grads: Sequence[T], anchor: T, weights: Sequence[T]) -> list[T | None]:
        """A pass from `outputs`, which all require gradients. `anchor` is a leaf that the graph's inputs descend from.

        Where the framework keeps gradients on leaves, it adds to them there and returns an empty list. Otherwise it
        returns the gradient of each of `weights`, or None for an unused one.
        """

    def backward_inputs(
        self, outputs: Sequence[T], grads: Sequence[T], anchor: T, weights: Sequence[T]
    ) -> Callable[[], list[T | None]]:
        """Run only what leads to `anchor`, and return the function that runs the rest. No gradient is computed twice.

        A custom node cannot be split: if it leads to `anchor`, it gives all its gradients now.
        """
