"""Lets an overflow in one pipeline stage stop them all, however often each checks its gradients.

A stage may have several optimizers, or nothing to train. So the stages that train exchange one flag for all their
gradients, at their first check after a step. A later check takes that answer, unless it repeats an earlier one.
"""

from __future__ import annotations

import itertools
import math
import warnings
import weakref
from collections.abc import Sequence, Set

from hyper_parallel.core.grads import any_rank, backward_stores_gradients, gradient_places, total_norm
from hyper_parallel.platform import Group, Tensor, get_platform, memory, ops
from hyper_parallel.platform.common.transfers import check_later
from hyper_parallel.transport.arrays import Array

_CHECKING = (
    "checking gradients for overflow (every stage with a trainable parameter must, and all must repeat a check if one "
    "does)"
)


class OverflowVote:
    """Among the stages of one schedule. Parameters are known by their ids."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._handed_out: dict[int, list[weakref.ref[Tensor]]] = {}  # where the user keeps the gradients
        self._table: Tensor | None = None  # for each rank, whether it trains
        self._may_change = False  # whether the table is worth a collective a step
        self._verdict: Tensor | None = None
        self._checked: set[int] = set()  # since the verdict
        self._ever_checked: set[int] = set()

    def end_step(self, parameters: Sequence[Tensor]) -> None:
        """All ranks call it, with the parameters that they train."""
        self._verdict, group = None, self.group
        if not backward_stores_gradients():
            self._handed_out = {id(p): list(map(weakref.ref, gradient_places(p))) for p in parameters}
        if group.size > 1 and ((is_first := self._table is None) or self._may_change):
            own = memory.zeros((1,), "float32", group.device_type) + float(bool(parameters))
            checks = get_platform().comm.group(group.ranks, group.device_type, "checks")
            (self._table,) = checks.all_gather([own], [(group.size,)], "finding the stages that train")()
            self._may_change = not is_first or len(self._training()) < group.size

    def any(self, flag: Tensor, checked: Set[int]) -> Tensor:
        """1 if any stage has overflowed. `flag` says whether the `checked` parameters' gradients have."""
        own = ops.cast(memory.copy(flag, self.group.device_type), "float32").reshape((1,))
        if self._verdict is None or self._checked & checked:
            self._verdict, self._checked, self._may_change = self._exchange(own, checked), set(), True
        else:
            check_later(_refuse_late, [own, self._verdict])
        self._checked |= checked
        self._ever_checked |= checked
        return ops.clamp_max(own + self._verdict, 1.0).reshape(tuple(flag.shape))

    def _exchange(self, flag: Tensor, checked: Set[int]) -> Tensor:
        # A gradient that no optimizer has is never cleared, and must not stop every step.
        keys = self._ever_checked or self.parameters
        if others := [p for key, p in self.parameters.items() if key in keys and key not in checked]:
            largest = total_norm([(parameter, self._gradient(parameter)) for parameter in others], math.inf, None)
            flag = flag + memory.copy(overflow_flag(largest), self.group.device_type)
        if len(ranks := self._training()) < self.group.size:
            warnings.warn(
                f"The stages on ranks {[rank for rank in self.group.ranks if rank not in ranks]} train nothing, so "
                "they hear of no overflow. If one of them scales the loss, give it the others' scale at every step.",
                stacklevel=2,
            )
        if self.group.ranks[self.group.index] not in ranks:
            return flag
        return any_rank(flag, [get_platform().comm.group(ranks, self.group.device_type, "checks")], _CHECKING)

    def _gradient(self, parameter: Tensor) -> Tensor | None:
        handed_out = (each() for each in self._handed_out.get(id(parameter), ()))
        return next(itertools.chain(gradient_places(parameter), handed_out), None)

    def _training(self) -> list[int]:
        assert self._table is not None
        return [rank for rank, trains in zip(self.group.ranks, memory.to_numpy(self._table)) if trains]


def overflow_flag(largest: Tensor) -> Tensor:
    return 1 - ops.cast(largest < math.inf, "float32")


def _refuse_late(own: Array, verdict: Array) -> None:
    if own.any() and not verdict.any():
        raise RuntimeError(
            "These gradients have overflowed since the pipeline's stages agreed that none had, so only this stage "
            "would skip its step. Finish all gradients before the first check, or use hyper_parallel.LossScaler."
        )
