"""What a pipeline needs of the sharded modules in a stage. It lies here so that neither imports the other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from hyper_parallel.platform.api import Tensor


class HeldWeights(Protocol):
    """Weights that were gathered once. Until `release`, modules compute with them and start no collective."""

    @property
    def shards(self) -> Sequence[Tensor]:
        """The trainable parameters."""

    @property
    def weights(self) -> Sequence[Tensor]:
        """For each of `shards`, the leaf that stands in for it. Differentiate with respect to these."""

    def reduce(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Turn the gradients of `weights`, in any float dtype, into those of `shards`, with one reduction a unit.

        Where the framework keeps gradients on parameters, they are also accumulated there, as by a backward pass.
        """

    def release(self) -> None: ...


@runtime_checkable
class HoldsWeights(Protocol):
    def hold_weights(self) -> HeldWeights:
        """Gather the weights of this module and of all sharded modules below it."""
