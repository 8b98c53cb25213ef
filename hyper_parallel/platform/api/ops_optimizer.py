"""The ops that update parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from hyper_parallel.platform.api.tensor import T


class AdamWStep(NamedTuple):
    step: int  # 1 for the first
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class OptimizerOps(Protocol[T]):  # type: ignore[misc]  # the roles share one invariant T
    def adamw(
        self,
        parameters: Sequence[T],
        grads: Sequence[T],
        exp_avgs: Sequence[T],
        exp_avg_sqs: Sequence[T],
        step: AdamWStep,
    ) -> None:
        """One step of torch's AdamW, in place [layout.write-through] and unrecorded. Gradients are left unchanged.

        The parameters lie on one device. It computes in the dtype of the moments, which is float32 or float64.
        """
