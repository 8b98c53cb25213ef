"""The role that runs backward in pieces, for pipelines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from hyper_parallel.platform.api.tensor import T


class Tape(Protocol[T]):
    """Many graphs may be alive at once, and run backward in any order.

    A pass starts from `outputs`, which all require gradients, with one of `grads` for each. `anchor` is a leaf that
    the inputs of the graph descend from. Where the framework keeps gradients on leaves, a pass adds to them there and
    returns an empty list. Otherwise it returns the gradient of each of `weights`, or None for an unused one.
    """

    def record(self) -> AbstractContextManager[object]:
        """Inside, ops are recorded, and their graph outlives the block."""

    def backward(self, outputs: Sequence[T], grads: Sequence[T], anchor: T, weights: Sequence[T]) -> list[T | None]:
        """The whole pass."""

    def backward_inputs(
        self, outputs: Sequence[T], grads: Sequence[T], anchor: T, weights: Sequence[T]
    ) -> Callable[[], list[T | None]]:
        """Run only what leads to `anchor`, and return the function that runs the rest. No gradient is computed twice.

        A custom node cannot be split: if it leads to `anchor`, it gives all its gradients now.
        """
