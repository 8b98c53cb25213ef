"""One outermost sharded forward: it gathers and frees the units that it calls, and records that for backward.

`pre_forward` takes a unit's full weights (from a prefetch, a holder, shared pages or a gather), passes them through a
Gather node, and shadows the shards with them. It then starts gathering the unit that came next last time.
`post_forward` takes the shadows away. In between, `swap` replaces each view of those weights that autograd saves by
its location, so that they are freed and backward gathers them again.

What must stay true:
- All ranks enter the same units in the same order. Each entry is noted, so a divergence is named.
- No op of ours is recorded between a shard and its Gather: recompute would count it [autograd.views-unrecorded].
- A group of one takes the same path [leaf.size-one].
- A forward's write to a gathered weight would be lost, so it raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Sequence
from functools import partial

from hyper_parallel.fsdp.backward import current_backward, fence, forget_failed_work
from hyper_parallel.fsdp.nodes import Gather, SwappedWeight, Wait
from hyper_parallel.fsdp.param import FSDPParam
from hyper_parallel.fsdp.param_group import Call, FSDPParamGroup, Trace
from hyper_parallel.fsdp.unsharded import BackwardHold, drop_prefetches
from hyper_parallel.fsdp.writes import refuse_changed, refuse_repeated_rows, rough_digests, written
from hyper_parallel.platform import Group, Tensor, autograd, memory
from hyper_parallel.platform.common.tree import tree_leaves

_COMPARED_EVERY = 256  # calls of a unit, from its first with gradients and its first without


class Forward:
    def __init__(self, units: Sequence[FSDPParamGroup], root: FSDPParamGroup | None = None) -> None:
        """`units` are those that it expects to use. One that it comes across later costs a further Wait."""
        self._expected, self._root = [unit for unit in units if unit.parameters], root
        self._backward = current_backward()  # set in a recompute
        self._trace: Trace = []
        self._prepared: dict[FSDPParamGroup, None] = {}
        self._links: dict[FSDPParamGroup, tuple[Wait, Tensor, list[FSDPParam]]] = {}
        self._swappable: dict[int, tuple[Call, int]] = {}
        self._contents: dict[FSDPParamGroup, list[Tensor]] = {}
        self._order: list[FSDPParamGroup] = []
        self._follows_last_order = root is not None and self._backward is None
        self.on_backward: Callable[[], None] | None = None

    def pre_forward(self, unit: FSDPParamGroup, inputs_need_gradients: Callable[[], bool] = bool) -> Call:
        """Gather a unit and show its weights to its modules."""
        if unit not in self._prepared:
            self._prepare([unit] if self._prepared else list(dict.fromkeys([*self._expected, unit])))
        call, is_recording, watched = Call(unit), autograd.is_recording(), False
        call.weights = weights = self._backward.hold(unit).weights if self._backward else self._gather(unit)
        if is_recording:
            call.trainable = unit.params.trainable()
            link = self._link(unit, call.trainable) if call.trainable else None
            call.is_needed, call.stamp = link is not None or inputs_need_gradients(), unit.params.stamp()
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
            unit.unsharded.for_backward = None
            if call.is_needed and unit.unsharded.gathers_a_copy:
                unit.unsharded.for_backward = hold = self._hold(call, weights)
                watched = hold is not None and hold.is_optional
        call.versions = memory.versions(call.weights)
        is_for_user = unit.scope is not None and self._root is None
        if not is_for_user:
            self._watch(unit, weights, is_recording)
        unit.unsharded.to_unsharded(call.weights, watched=watched or is_for_user)
        return call

    def post_forward(self, call: Call, *, failed: bool = False) -> None:
        unit, weights, call.weights = call.unit, call.weights, ()
        unit.unsharded.to_sharded()
        for key in call.keys:
            self._swappable.pop(key, None)
        if call.opened_at >= 0:
            call.closed_at = len(self._trace)
            self._trace.append(call)
        before = self._contents.pop(unit, None)
        if not failed:
            refuse_written(unit, call.versions, weights)
            if before:
                counts, unit.calls = unit.calls, [0, 0]  # so that it raises again
                refuse_changed(unit.params, before, weights)
                unit.calls = counts

    def swap(self, saved: Tensor) -> SwappedWeight | None:
        found = self._swappable.get(memory.storage_key(saved))
        if found is None:
            return None
        found[0].is_needed = True
        return SwappedWeight(self._trace, *found, memory.locate(saved))

    def prefetch_from(self, output: object, inputs: object) -> None:
        """Let backward start its first gather as it reaches the root's output. Its first node comes a head later."""
        root, trace = self._root, self._trace
        held = root.unsharded.for_backward if root and trace and trace[-1].unit is root else None
        if root is None or held is None or not held.is_optional or self._backward:
            return
        hold, position, given = weakref.ref(held), len(trace) - 1, set(map(id, tree_leaves(inputs)))

        def start() -> None:
            if hold() is root.unsharded.for_backward is not None and (backward := current_backward()):
                backward.advance(trace, position)

        for tensor in tree_leaves(output):
            if autograd.requires_grad(tensor) and id(tensor) not in given:
                autograd.before_backward(tensor, partial(autograd.untraced, start))

    def end(self) -> None:
        if self._backward is None and self._prepared:
            drop_prefetches()
            fence([unit for unit in self._prepared if not unit.scope], "ending a forward")
            if self._root and not self._root.scope:  # there, ranks may differ, and they must prefetch alike
                self._root.last_order = self._order

    def _watch(self, unit: FSDPParamGroup, weights: Sequence[Tensor], is_recording: bool) -> None:
        if unit.params.overwritten:
            refuse_repeated_rows(unit.params, weights)
        if not unit.calls[is_recording] % _COMPARED_EVERY:
            self._contents[unit] = rough_digests(weights)
        unit.calls[is_recording] += 1

    def _prepare(self, units: list[FSDPParamGroup]) -> None:
        is_first = not self._prepared
        self._prepared.update(dict.fromkeys(units))
        if self._backward:
            return
        if is_first:
            forget_failed_work()
        # With nothing to train there is no Wait, and so no fence at the end of a backward.
        may_share = not autograd.is_recording() or any(unit.params.trainable() for unit in units)
        sharing: dict[Group, list[FSDPParamGroup]] = {}
        moved: set[Group] = set()
        for unit in units:
            if unit.params.acts_full:
                unit.params.stop_acting_full()
            if unit.scope is None and not unit.unsharded.is_open:
                unit.unsharded.reads_shared_pages, is_in_place = False, unit.params.inspect()
                if unit.params.shared_wholes and may_share and not unit.unsharded.for_user:
                    sharing.setdefault(unit.options.shard_group, []).append(unit)
                    moved.update(() if is_in_place else (unit.options.shard_group,))
        for group, members in sharing.items():
            is_shared = not _on_any_rank(group, group in moved, members[0])
            for unit in members:
                unit.unsharded.reads_shared_pages = is_shared

    def _gather(self, unit: FSDPParamGroup) -> list[Tensor]:
        if held := unit.unsharded.for_user:
            if self._root and not unit.scope:
                unit.unsharded.for_user = None
                unit.unsharded.note_entry()
                held.close()
            return held.weights()
        unit.unsharded.note_entry()
        step = len(self._order)
        self._order.append(unit)
        following = unit.forward_prefetch
        if self._follows_last_order and self._root:
            expected = self._root.last_order[step : step + 2]
            self._follows_last_order = expected[:1] == [unit]
            following = following or (expected[1:] if self._follows_last_order else [])
        if unit.options.shard_group.queues_messages:  # queued after the wait, a prefetch would leave the link idle
            unit.unsharded.unshard()
            self._prefetch(following)
        weights = unit.unsharded.wait_for_unshard()
        self._prefetch(following)
        return weights

    def _prefetch(self, units: Sequence[FSDPParamGroup]) -> None:
        for unit in units:
            if unit in self._prepared:
                unit.unsharded.unshard()

    def _frees(self, unit: FSDPParamGroup) -> bool:
        # The root's weights are the first that backward needs, and it needs them to the end.
        is_root = unit is self._root and len(unit.family) > 1
        is_wanted = unit.options.reshards_after_forward and not (is_root or unit.scope or self._backward)
        return is_wanted and unit.unsharded.gathers_a_copy and self._root is not None

    def _hold(self, call: Call, weights: list[Tensor]) -> BackwardHold | None:
        unit, options, root = call.unit, call.unit.options, self._root
        if options.device == "cpu" or root is None or len(root.family) == 1 or unit.scope:
            return None if call.regathers else BackwardHold(weights)
        if call.regathers:  # it stays swapped out of the graph, so that its first use prefetches the unit before it
            return BackwardHold(weights) if unit is root.family[-1] else None
        is_optional = unit is root and options.reshards_after_forward and options.reshards_after_backward
        return BackwardHold([] if is_optional else weights, is_optional=is_optional)

    def _link(self, unit: FSDPParamGroup, trainable: list[FSDPParam]) -> tuple[Wait, Tensor]:
        if unit not in self._links or self._links[unit][2] != trainable:
            # The first Wait takes every shard, so that no reduction has to finish before the end of backward.
            units = [unit] if self._links else [other for other in self._prepared if not other.unsharded.is_open]
            covered = {other: parameters for other in units if (parameters := other.params.trainable())}
            parameters = [parameter for own in covered.values() for parameter in own]
            for parameter in parameters:
                if not parameter.is_watched:
                    parameter.watch()
                parameter.trusts_next_gradient &= self._backward is not None
            wait = Wait(self._trace, units, parameters, replayed=self._backward is not None)
            wait.on_backward = self.on_backward
            (token,) = autograd.apply(wait, [parameter.shard for parameter in parameters])
            self._links.update({other: (wait, token, own) for other, own in covered.items()})
        return self._links[unit][:2]


def refuse_written(
    unit: FSDPParamGroup, versions: list[int], weights: Sequence[Tensor], but: Container[int] = ()
) -> None:
    now = memory.versions(weights)
    for index, (old, new) in enumerate(zip(versions, now)) if now != versions else ():
        if old != new and index not in but:
            raise written(unit.parameters[index])


def _frozen(unit: FSDPParamGroup, trainable: list[FSDPParam]) -> list[int]:
    chosen = set(trainable)
    return [index for index, parameter in enumerate(unit.parameters) if parameter not in chosen]


def _on_any_rank(group: Group, flag: bool, first: FSDPParamGroup) -> bool:
    """Also a fence: once all ranks have answered, all have finished writing their shards."""
    own = memory.zeros((1,), "float32", group.device_type)
    return bool(memory.to_numpy(group.all_reduce([own + 1 if flag else own], first.options.gathering)()[0])[0])
