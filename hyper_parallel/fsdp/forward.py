"""One outermost sharded forward: it opens and closes the calls of units, and records them for backward."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hyper_parallel.fsdp.backward import current_backward, fence, forget_failed_work
from hyper_parallel.fsdp.nodes import Gather, SwappedWeight, Wait
from hyper_parallel.fsdp.parameter import ShardedParameter
from hyper_parallel.fsdp.trace import Call, Trace
from hyper_parallel.fsdp.unit import Unit, drop_prefetches
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Group, Tensor

_LARGEST_COMPARED = 1 << 20


class Forward:
    def __init__(self, units: Sequence[Unit], root: Unit | None = None) -> None:
        """`units` are those that it expects to use. One that it comes across later costs a further Wait."""
        self._platform = get_platform()
        self._expected, self._root = [unit for unit in units if unit.shards], root
        self._backward = current_backward()  # set in a recompute
        self._trace: Trace = []
        self._prepared: dict[Unit, None] = {}
        self._links: dict[Unit, tuple[Wait, Tensor, list[ShardedParameter]]] = {}
        self._swappable: dict[int, tuple[Call, int]] = {}
        self._contents: dict[Unit, dict[int, bytes]] = {}
        self._order: list[Unit] = []
        self._follows_last_order = root is not None and self._backward is None
        self.on_backward: Callable[[], None] | None = None

    def open(self, unit: Unit, inputs_need_gradients: Callable[[], bool] = bool) -> Call:
        """Gather a unit and show its weights to its modules."""
        memory, autograd = self._platform.memory, self._platform.autograd
        if unit not in self._prepared:
            self._prepare([unit] if self._prepared else list(dict.fromkeys([*self._expected, unit])))
        call, is_recording = Call(unit), autograd.is_recording()
        call.weights = weights = self._backward.weights(unit) if self._backward else self._gather(unit)
        if is_recording:
            call.trainable = _trainable(unit)
            link = self._link(unit, call.trainable) if call.trainable else None
            call.is_needed, call.stamp = link is not None or inputs_need_gradients(), unit.stamp()
            call.opened_at = len(self._trace)
            self._trace.append(call)
            if link:
                frozen = [] if len(call.trainable) == len(weights) else _frozen(unit, call.trainable)
                call.weights = autograd.apply(Gather(self._trace, call, link[0]), [link[1]], frozen)
            call.regathers = self._frees(unit)
            if call.regathers:
                call.keys = list(map(memory.storage_key, weights))
                self._swappable.update({key: (call, index) for index, key in enumerate(call.keys) if key})
        if self._backward is None:
            unit.drop_resident()
            if call.is_needed and unit.gathers_a_copy and not call.regathers:
                unit.resident = weights
        call.versions = memory.versions(call.weights)
        if is_recording not in unit.compared:
            unit.compared.add(is_recording)
            self._contents[unit] = _frozen_contents(unit, call.weights)
        unit.show(call.weights)
        return call

    def close(self, call: Call, *, failed: bool = False) -> None:
        unit, weights, call.weights = call.unit, call.weights, ()
        unit.hide()
        for key in call.keys:
            self._swappable.pop(key, None)
        if call.opened_at >= 0:
            call.closed_at = len(self._trace)
            self._trace.append(call)
        before = self._contents.pop(unit, None)
        if not failed:
            refuse_written(unit, call.versions, weights)
            for index, now in _frozen_contents(unit, weights).items() if before else ():
                if before and before.get(index, now) != now:
                    unit.compared.clear()
                    raise _written(unit, unit.parameters[index].name)

    def swap(self, saved: Tensor) -> SwappedWeight | None:
        memory = self._platform.memory
        found = self._swappable.get(memory.storage_key(saved))
        if found is None:
            return None
        found[0].is_needed = True
        return SwappedWeight(self._trace, *found, memory.locate(saved))

    def end(self) -> None:
        if self._backward is None and self._prepared:
            drop_prefetches()
            fence([unit for unit in self._prepared if not unit.scope], "ending a forward")
            if self._root and not self._root.scope:  # there, ranks may differ, and they must prefetch alike
                self._root.last_order = self._order

    def _prepare(self, units: list[Unit]) -> None:
        is_first = not self._prepared
        self._prepared.update(dict.fromkeys(units))
        if self._backward:
            return
        if is_first:
            forget_failed_work()
        # With nothing to train there is no Wait, and so no fence at the end of a backward.
        may_share = not self._platform.autograd.is_recording() or any(map(_trainable, units))
        sharing: dict[Group, list[Unit]] = {}
        moved: set[Group] = set()
        for unit in units:
            if unit.acts_whole:
                stop_acting_whole(unit)
            if unit.scope is None and not unit.is_open:
                unit.reads_shared_pages, is_in_place = False, unit.inspect()
                if unit.shared_wholes and may_share and not unit.held:
                    sharing.setdefault(unit.group, []).append(unit)
                    moved.update(() if is_in_place else (unit.group,))
        for group, members in sharing.items():
            is_shared = not _on_any_rank(group, group in moved, members[0])
            for unit in members:
                unit.reads_shared_pages = is_shared

    def _gather(self, unit: Unit) -> list[Tensor]:
        if held := unit.held:
            if self._root and not unit.scope:
                unit.held = None
                unit.note_entry()
            return held.weights()
        unit.note_entry()
        step = len(self._order)
        self._order.append(unit)
        following = unit.forward_prefetch
        if self._follows_last_order and self._root:
            expected = self._root.last_order[step : step + 2]
            self._follows_last_order = expected[:1] == [unit]
            following = following or (expected[1:] if self._follows_last_order else [])
        weights = unit.gather()
        for other in following:
            if other in self._prepared:
                other.prefetch()
        return weights

    def _frees(self, unit: Unit) -> bool:
        # The root's weights are the first that backward needs, and it needs them to the end.
        is_root = unit is self._root and len(unit.family) > 1
        is_wanted = unit.reshards_after_forward and not (is_root or unit.scope or self._backward)
        return is_wanted and unit.gathers_a_copy and self._root is not None

    def _link(self, unit: Unit, trainable: list[ShardedParameter]) -> tuple[Wait, Tensor]:
        if unit not in self._links or self._links[unit][2] != trainable:
            # The first Wait takes every shard, so that no reduction has to finish before the end of backward.
            units = [unit] if self._links else [other for other in self._prepared if not other.is_open]
            covered = {other: parameters for other in units if (parameters := _trainable(other))}
            parameters = [parameter for own in covered.values() for parameter in own]
            for parameter in parameters:
                if not parameter.is_watched:
                    parameter.watch()
                parameter.trusts_next_gradient &= self._backward is not None
            wait = Wait(self._trace, units, parameters, replayed=self._backward is not None)
            wait.on_backward = self.on_backward
            (token,) = self._platform.autograd.apply(wait, [parameter.shard for parameter in parameters])
            self._links.update({other: (wait, token, own) for other, own in covered.items()})
        return self._links[unit][:2]


def refuse_written(unit: Unit, versions: list[int], weights: Sequence[Tensor]) -> None:
    now = unit.platform.memory.versions(weights)
    if now != versions:
        name = next(parameter.name for parameter, old, new in zip(unit.parameters, versions, now) if old != new)
        raise _written(unit, name)


def _written(unit: Unit, name: str) -> RuntimeError:
    return RuntimeError(
        f"'{name}' of {unit.label} was changed in place while it was gathered, and such a change does not reach "
        "the shards. Make it a buffer or pass it in ignored_params, or set it with load_state_dict."
    )


def _frozen_contents(unit: Unit, weights: Sequence[Tensor]) -> dict[int, bytes]:
    """Modules keep running state in frozen parameters, and no version counter sees `ops.assign` or `.data`."""
    memory = unit.platform.memory
    return {
        index: memory.to_numpy(memory.alias(weights[index])).tobytes()
        for index in _frozen(unit, _trainable(unit))
        if 0 < math.prod(unit.parameters[index].shape) <= _LARGEST_COMPARED
    }


def stop_acting_whole(unit: Unit) -> None:
    unit.acts_whole = False
    for shard in unit.shards:
        unit.platform.guards.act_whole(shard, False)


def _trainable(unit: Unit) -> list[ShardedParameter]:
    requires_grad = unit.platform.autograd.requires_grad
    return [parameter for parameter in unit.parameters if requires_grad(parameter.shard)]


def _frozen(unit: Unit, trainable: list[ShardedParameter]) -> list[int]:
    chosen = set(trainable)
    return [index for index, parameter in enumerate(unit.parameters) if parameter not in chosen]


def _on_any_rank(group: Group, flag: bool, first: Unit) -> bool:
    """Also a fence: once all ranks have answered, all have finished writing their shards."""
    memory = get_platform().memory
    own = memory.zeros((1,), "float32", group.device_type)
    return bool(memory.to_numpy(group.all_reduce([own + 1 if flag else own], first.gathering)()[0])[0])
