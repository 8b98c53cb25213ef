"""The collectives of a backward pass.

Their order must not depend on what a rank happened to use or save, so it is fixed by the forward: the trace, run in
reverse, gathers where a call closed and reduces where it opened. Autograd runs its nodes in reverse order too. Each
node that it does run moves a cursor, and the calls that the cursor passes over take part with no gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hyper_parallel.fsdp.held import Held
from hyper_parallel.fsdp.parameter import ShardedParameter
from hyper_parallel.fsdp.reduction import DEFERRING, Reductions, accumulate, widened
from hyper_parallel.fsdp.trace import Call, Trace
from hyper_parallel.fsdp.unit import Gradients, Unit, drop_prefetches
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor

_running: dict[int, Backward] = {}  # more than one under reentrant recompute


class Backward:
    def __init__(self) -> None:
        self._platform = get_platform()
        self._cursors: dict[int, tuple[Trace, int]] = {}
        self._reductions = Reductions()
        self._visited: dict[Unit, None] = {}
        self._delivered: list[ShardedParameter] = []
        self._main_grads: Gradients = {}
        self._commits: dict[ShardedParameter, Callable[[Tensor], None]] = {}
        self._ends_a_forward = False

    def weights(self, unit: Unit) -> list[Tensor]:
        """They stay until the unit's gradients are reduced."""
        if unit.resident is None:
            unit.resident = unit.held.wait() if unit.scope and unit.held else unit.gather()
        self._visited[unit] = None
        return unit.resident

    def advance(self, trace: Trace, target: int) -> bool:
        """Do all that lies at or after `target`. False if the cursor was already beyond it."""
        position = self._cursors.get(id(trace), (trace, len(trace)))[1]
        if position < target:
            return False
        self._cursors[id(trace)] = trace, target
        for at in range(position - 1, target - 1, -1):
            if trace[at].closed_at == at:
                self._enter(trace, trace[at])
            else:
                self._leave(trace[at], dict.fromkeys(trace[at].trainable))
        return True

    def reduce(self, trace: Trace, call: Call, grads: Gradients) -> None:
        if self.advance(trace, call.opened_at + 1):
            self._cursors[id(trace)] = trace, call.opened_at
        self._leave(call, grads)

    def deliver(self, units: Sequence[Unit], parameters: list[ShardedParameter], replayed: bool) -> list[Tensor | None]:
        """Finish the reductions, and hand out the gradients of these shards."""
        self._flush(units)
        fence(units, "ending a backward pass")
        self._ends_a_forward |= not replayed
        self._delivered += parameters
        grads = [self._reductions.results.pop(parameter, None) for parameter in parameters]
        for unit in units:
            if unit.held and unit.syncs_gradients:
                unit.held.expect_update()
        for index, (parameter, grad) in enumerate(zip(parameters, grads)):
            if grad is not None:
                grads[index] = grad = self._fitted(parameter, grad)
                earlier = parameter.delivered
                parameter.delivered = grad if earlier is None else widened(earlier) + widened(grad)
                # MindSpore hands the result of a nested backward to the leaf a second time.
                parameter.trusts_next_gradient |= replayed and not self._platform.modules.stores_gradients
        return grads

    def reduce_now(self, units: Sequence[Unit], grads: Gradients) -> Gradients:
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
        left = {p: grad for p, grad in self._reductions.results.items() if p.unit in flushed}
        if left and not self._platform.modules.stores_gradients:
            raise RuntimeError(
                f"{next(iter(left)).unit.label} holds gradients of earlier micro-batches, but took no part in this "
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

    def _enter(self, trace: Trace, call: Call) -> None:
        unit = call.unit
        if not call.is_needed:
            return
        if call.stamp != unit.stamp():
            raise RuntimeError(
                f"A weight of {unit.label} has been modified by an inplace operation since the forward that this "
                "backward belongs to. Step the optimizer after backward, or run the forward again."
            )
        if call.regathers:
            self.weights(unit)
            unit.entered = call
        for following in unit.backward_prefetch or _next_to_gather(trace, call.closed_at):
            if following.resident is None:
                following.prefetch()

    def _leave(self, call: Call, grads: Gradients) -> None:
        unit, weights = call.unit, call.unit.resident
        unit.drop_resident()
        if weights and not unit.reshards_after_backward and unit.gathers_a_copy and unit.held is None:
            unit.held = Held(unit, weights.copy)
        if grads:
            self._reductions.add(unit, grads)

    def _flush(self, units: Sequence[Unit]) -> None:
        self._reductions.finish()
        if DEFERRING:
            for unit in units:
                self._reductions.flush(unit)
            self._reductions.finish()

    def _fitted(self, parameter: ShardedParameter, grad: Tensor) -> Tensor:
        """On the shard's device and in its dtype."""
        unit, platform = parameter.unit, self._platform
        if unit.shard_device != unit.device:
            grad = platform.memory.copy(grad, unit.shard_device)
        if unit.keeps_main_grad:
            if parameter not in self._commits:
                self._commits[parameter] = platform.guards.begin_main_grad(parameter.shard)
            accumulate(self._main_grads, {parameter: parameter.hooked(widened(grad))})
        return grad if platform.memory.dtype_name(grad) == parameter.dtype else platform.ops.cast(grad, parameter.dtype)

    def _store(self, grads: Gradients) -> Gradients:
        """Do what autograd does with the gradient of a leaf."""
        modules, memory = self._platform.modules, self._platform.memory
        stored: Gradients = {}
        for parameter, grad in grads.items():
            if grad is not None:
                stored[parameter] = grad = parameter.hooked(self._fitted(parameter, grad))
                if modules.stores_gradients:
                    earlier = modules.grad(parameter.shard)
                    modules.set_grad(parameter.shard, memory.copy(grad) if earlier is None else earlier + grad)
                self._delivered.append(parameter)
        return stored

    def _finish_gradients(self) -> None:
        for parameter, total in self._main_grads.items():
            assert total is not None
            self._commits[parameter](total)
        self._platform.guards.mark_gradients([parameter.shard for parameter in self._delivered])

    def _release(self) -> None:
        for unit in self._visited:
            unit.drop_resident()
        for parameter in self._delivered:
            parameter.delivered = None


def current_backward() -> Backward | None:
    autograd = get_platform().autograd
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


def fence(units: Sequence[Unit], doing: str) -> None:
    """Return when no rank reads the shared weights of these units any more, so that each may write its shards."""
    for group in dict.fromkeys([unit.group for unit in units if unit.reads_shared_pages]):
        group.barrier(doing)


def _next_to_gather(trace: Trace, position: int) -> list[Unit]:
    for at in range(position - 1, max(-1, position - 64), -1):  # bounded, for a model in which none regathers
        call = trace[at]
        if call.closed_at == at and call.regathers and call.is_needed:
            return [call.unit]
    return []
