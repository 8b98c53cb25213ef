"""The collectives of a backward pass.

The forward leaves a trace, in which each call of a unit stands where it opened and where it closed. Backward runs it
in reverse: `pre_backward` gathers where a call closed, and `post_backward` starts a reduction where it opened. Autograd
runs its nodes in reverse order too. Each node that it does run moves a cursor, and the calls that the cursor passes
over take part with no gradients. `deliver`, from the last node, finishes the reductions.

What must stay true:
- The order of collectives depends on the trace alone, never on what a rank happened to use or save.
- A shard that changed since its forward raises, as any saved tensor would.
- With sync off a pass hands out nothing, and the next one with it on hands out the total, also for a unit that sat out.
- Over shared pages, no rank leaves the pass, and so writes its shards, while another still reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hyper_parallel.core.grads import accumulate, backward_stores_gradients, store_gradient, summed, widened
from hyper_parallel.fsdp.collectives import DEFERRING, Reductions
from hyper_parallel.fsdp.param import FSDPParam, ParamGrads
from hyper_parallel.fsdp.param_group import Call, FSDPParamGroup, Trace, group_of
from hyper_parallel.fsdp.unsharded import BackwardHold, UserHold, drop_prefetches
from hyper_parallel.platform import Tensor, autograd, get_platform, guards, memory, ops

_running: dict[int, Backward] = {}  # more than one under reentrant recompute


class Backward:
    def __init__(self) -> None:
        self._cursors: dict[int, tuple[Trace, int]] = {}
        self._reductions = Reductions()
        self._visited: dict[FSDPParamGroup, None] = {}
        self._delivered: list[FSDPParam] = []
        self._main_grads: ParamGrads = {}
        self._commits: dict[FSDPParam, Callable[[Tensor], None]] = {}
        self._ends_a_forward = False

    def hold(self, unit: FSDPParamGroup) -> BackwardHold:
        """The full weights stay until the unit's gradients are reduced."""
        unsharded = unit.unsharded
        if unsharded.for_backward is None or not unsharded.for_backward.weights:
            kept = unit.scope and unsharded.for_user
            unsharded.for_backward = BackwardHold(kept.wait() if kept else unsharded.wait_for_unshard())
        self._visited[unit] = None
        return unsharded.for_backward

    def advance(self, trace: Trace, target: int) -> bool:
        """Do all that lies at or after `target`. False if the cursor was already beyond it."""
        position = self._cursors.get(id(trace), (trace, len(trace)))[1]
        if position < target:
            return False
        self._cursors[id(trace)] = trace, target
        for at in range(position - 1, target - 1, -1):
            if trace[at].closed_at == at:
                self._pre_backward(trace, trace[at])
            else:
                self._post_backward(trace[at], dict.fromkeys(trace[at].trainable))
        return True

    def reduce(self, trace: Trace, call: Call, grads: ParamGrads) -> None:
        if self.advance(trace, call.opened_at + 1):
            self._cursors[id(trace)] = trace, call.opened_at
        self._post_backward(call, grads)

    def deliver(
        self, units: Sequence[FSDPParamGroup], parameters: list[FSDPParam], replayed: bool
    ) -> list[Tensor | None]:
        """Finish the reductions, and hand out the gradients of these shards."""
        self._flush(units)
        fence(units, "ending a backward pass")
        self._ends_a_forward |= not replayed
        self._delivered += parameters
        grads = [self._reductions.results.pop(parameter, None) for parameter in parameters]
        for unit in units:
            if unit.unsharded.for_user and unit.options.syncs_gradients:
                unit.unsharded.for_user.expect_update()
        # MindSpore hands the result of a nested backward to the leaf a second time.
        comes_twice = replayed and not backward_stores_gradients()
        for index, (parameter, grad) in enumerate(zip(parameters, grads)):
            if grad is not None:
                grads[index] = grad = self._fitted(parameter, grad)
                earlier = parameter.delivered
                parameter.delivered = grad if earlier is None else summed(earlier, grad)
                parameter.trusts_next_gradient |= comes_twice
        return grads

    def reduce_now(self, units: Sequence[FSDPParamGroup], grads: ParamGrads) -> ParamGrads:
        """For gradients that were computed outside the graph. They are stored where the framework does that."""
        for unit in units:
            if own := {parameter: grads[parameter] for parameter in unit.parameters if parameter in grads}:
                self._reductions.add(unit, own)
        self._flush(units)
        stored = self._store(self._reductions.results)
        self._finish_gradients()
        return stored

    def end(self) -> None:
        if self._ends_a_forward:
            self._flush(list(DEFERRING))
        self._reductions.finish()
        flushed = self._reductions.flushed
        left = {p: grad for p, grad in self._reductions.results.items() if group_of(p) in flushed}
        if left and not backward_stores_gradients():
            raise RuntimeError(
                f"{next(iter(left)).options.label} holds gradients of earlier micro-batches, but took no part in this "
                "last one, so value_and_grad cannot return them. Apply fully_shard to the whole model too."
            )
        self._store(left)
        self._finish_gradients()
        self._release()
        if not _running:
            drop_prefetches()

    def abandon(self) -> None:
        self._reductions.abandon()
        self._release()

    def _pre_backward(self, trace: Trace, call: Call) -> None:
        unit = call.unit
        if not call.is_needed:
            return
        if call.stamp != unit.params.stamp():
            raise RuntimeError(
                f"A weight of {unit.options.label} has been modified by an inplace operation since the "
                "forward that this backward belongs to. Step the optimizer after backward, or run the forward again."
            )
        # No reduction is under way before the first unit ends, so the link and the memory have room for two gathers.
        following = unit.backward_prefetch or _next_to_gather(trace, call.closed_at, 1 + _is_kept(call))
        if call.regathers:
            if unit.options.shard_group.queues_messages and not unit.scope:  # as in forward, to keep the link busy
                _prefetch([unit, *following])
            self.hold(unit).call = call
        _prefetch(following)

    def _post_backward(self, call: Call, grads: ParamGrads) -> None:
        unit, unsharded = call.unit, call.unit.unsharded
        held, unsharded.for_backward = unsharded.for_backward, None
        stays = held and not (held.is_optional or unit.options.reshards_after_backward or unsharded.for_user)
        if held and stays and unsharded.gathers_a_copy:
            unsharded.for_user = UserHold(unit.params, held.weights.copy)
        if grads:
            self._reductions.add(unit, grads)

    def _flush(self, units: Sequence[FSDPParamGroup]) -> None:
        self._reductions.finish()
        if DEFERRING:
            for unit in units:
                self._reductions.flush(unit)
            self._reductions.finish()

    def _fitted(self, parameter: FSDPParam, grad: Tensor) -> Tensor:
        """In the shard's dtype."""
        options = parameter.options
        if options.keeps_main_grad:
            if parameter not in self._commits:
                self._commits[parameter] = guards.begin_main_grad(parameter.shard)
            accumulate(self._main_grads, {parameter: parameter.hooked(widened(grad))})
        return grad if memory.dtype_name(grad) == parameter.dtype else ops.cast(grad, parameter.dtype)

    def _store(self, grads: ParamGrads) -> ParamGrads:
        """Do what autograd does with the gradient of a leaf."""
        stored: ParamGrads = {}
        for parameter, grad in grads.items():
            if grad is not None:
                stored[parameter] = grad = parameter.hooked(self._fitted(parameter, grad))
                store_gradient(parameter.shard, grad)
                self._delivered.append(parameter)
        return stored

    def _finish_gradients(self) -> None:
        for parameter, total in self._main_grads.items():
            assert total is not None
            self._commits[parameter](total)
        guards.mark_gradients([parameter.shard for parameter in self._delivered])

    def _release(self) -> None:
        for unit in self._visited:
            unit.unsharded.for_backward = None
        for parameter in self._delivered:
            parameter.delivered = None


def current_backward() -> Backward | None:
    key = autograd.backward_id()
    if key is None:
        return None
    if key not in _running:
        _running[key] = Backward()
        autograd.after_backward(lambda: _running.pop(key).end())
    return _running[key]


def forget_failed_work() -> None:
    """Called between passes: whatever is still under way was cut off by an exception."""
    while _running:
        _running.popitem()[1].abandon()
    drop_prefetches()


def fence(units: Sequence[FSDPParamGroup], doing: str) -> None:
    """Return when no rank reads the shared weights of these units any more, so that each may write its shards."""
    for group in dict.fromkeys([unit.options.shard_group for unit in units if unit.unsharded.reads_shared_pages]):
        group.barrier(doing)
    finish_uploads(units)


def finish_uploads(units: Sequence[FSDPParamGroup]) -> None:
    """Return when the device has read the offloaded shards that it has gathered, so that the host may write them."""
    for device in {unit.options.device for unit in units if unit.options.offloads}:
        get_platform().device.current_stream(device).record_event().synchronize()


def _prefetch(units: Sequence[FSDPParamGroup]) -> None:
    for unit in units:
        if unit.unsharded.for_backward is None:
            unit.unsharded.unshard()


def _is_kept(call: Call) -> bool:
    """Whether forward has left its weights gathered, as it does for the last unit on an accelerator."""
    return call.regathers and call.unit.options.device != "cpu" and call.unit.unsharded.for_backward is not None


def _next_to_gather(trace: Trace, position: int, count: int) -> list[FSDPParamGroup]:
    units: list[FSDPParamGroup] = []
    for at in range(position - 1, max(-1, position - 64), -1):  # bounded, for a model in which none regathers
        call = trace[at]
        if call.closed_at == at and call.regathers and call.is_needed and not _is_kept(call):
            units.append(call.unit)
            if len(units) == count:
                break
    return units
