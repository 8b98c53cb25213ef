"""Keeps units gathered across many forwards: `gathered` for users, and `hold_weights` for pipelines."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from hyper_parallel.fsdp.backward import Backward, finish_uploads, forget_failed_work
from hyper_parallel.fsdp.forward import Forward, refuse_written
from hyper_parallel.fsdp.param_group import Call, FSDPParamGroup
from hyper_parallel.fsdp.writes import share_changes
from hyper_parallel.platform import Tensor, autograd, memory, modules


class _Scope:
    """The units inside one `gathered`. All forwards until the next backward share one Gather for each of them, so
    the reductions do not depend on how many forwards a rank has run."""

    def __init__(self, units: list[FSDPParamGroup]) -> None:
        self._units = units
        self._linked: tuple[Forward, list[Call]] | None = None

    def link(self) -> None:
        if self._linked is None and autograd.is_recording() and autograd.backward_id() is None:
            forward = Forward(self._units)
            forward.on_backward = self.unlink
            self._linked = forward, [forward.pre_forward(unit) for unit in self._units if not unit.unsharded.is_open]

    def unlink(self) -> None:
        linked, self._linked = self._linked, None
        if linked:
            for call in reversed(linked[1]):
                linked[0].post_forward(call, failed=True)


@contextlib.contextmanager
def gathering(units: Sequence[FSDPParamGroup]) -> Iterator[None]:
    for unit in units:
        if unit.late and not (unit.scope or unit.unsharded.is_open):
            unit.late.adopt()
    units = [unit for unit in units if unit.parameters and not (unit.scope or unit.unsharded.is_open)]
    scope = _Scope(units)
    try:
        holds = [unit.unsharded.hold_for_user() for unit in units]
        weights = [hold.weights() for hold in holds]
        versions = [(memory.versions(own), unit.params.stamp()) for unit, own in zip(units, weights)]
        finish_uploads(units)
        for unit, hold in zip(units, holds):
            unit.scope, unit.unsharded.reads_shared_pages, unit.params.lender = scope, False, hold.lend
        yield
        loans = [(unit.params, hold.loans(), list(hold.wait())) for unit, hold in zip(units, holds)]
        are_unchanged = [stamp == unit.params.stamp() for unit, (_, stamp) in zip(units, versions)]
    finally:
        scope.unlink()
        for unit in units:
            unit.scope = unit.params.lender = None
        with contextlib.ExitStack() as closing:
            for unit in units:
                closing.callback(unit.reshard)
    share_changes(loans)
    for unit, own, (before, _), (_, lent, _), is_unchanged in zip(units, weights, versions, loans, are_unchanged):
        if is_unchanged:  # in a group of one, an update of the shards shows in the weights too
            refuse_written(unit, before, own, lent)


class HeldLeaves:
    """Whole weights as leaves of their own, for a caller that runs backward itself."""

    def __init__(self, units: Sequence[FSDPParamGroup]) -> None:
        requires_grad = autograd.requires_grad
        if autograd.backward_id() is None:  # a pipeline may run within the backward of its logits
            forget_failed_work()
        self._units = [unit for unit in units if unit.parameters and not unit.unsharded.is_open]
        self._parameters = [p for unit in self._units for p in unit.parameters if requires_grad(p.shard)]
        self.shards = [parameter.shard for parameter in self._parameters]
        self.weights: list[Tensor] = []
        for unit in self._units:
            leaves = [
                modules.new_parameter(weight) if requires_grad(shard) else weight
                for weight, shard in zip(unit.unsharded.hold_for_user().weights(), unit.params.shards)
            ]
            unit.reshard()
            unit.unsharded.to_unsharded(leaves)
            self.weights += [leaf for leaf, shard in zip(leaves, unit.params.shards) if requires_grad(shard)]

    def reduce(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        reduced = Backward().reduce_now(self._units, dict(zip(self._parameters, grads)))
        return [reduced.get(parameter) for parameter in self._parameters]

    def release(self) -> None:
        for unit in self._units:
            unit.unsharded.to_sharded()
        finish_uploads(self._units)
