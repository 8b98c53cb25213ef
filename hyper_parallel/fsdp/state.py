"""What happens around each call of a sharded module, and when one of its weights is looked up."""

from __future__ import annotations

import inspect
import threading
from contextlib import AbstractContextManager
from typing import TypeVar

from hyper_parallel.core.shards.strays import note_neighbours
from hyper_parallel.core.wrap import Args, Kwargs, Method
from hyper_parallel.fsdp.backward import current_backward
from hyper_parallel.fsdp.forward import Forward
from hyper_parallel.fsdp.param import FSDPParam
from hyper_parallel.fsdp.param_group import Call, FSDPParamGroup, group_of
from hyper_parallel.platform import Module, Tensor, autograd, memory, modules, ops
from hyper_parallel.platform.common.lengths import carry_marks
from hyper_parallel.platform.common.transfers import uploaded
from hyper_parallel.platform.common.tree import tree_leaves, tree_map
from hyper_parallel.transport.arrays import FLOAT_DTYPES

V = TypeVar("V")
_CALLERS = 14  # how far up the stack a forward may be from its lookup of a weight


class FSDPState:
    """The wrapper through which a sharded module enters its unit."""

    def __init__(self, unit: FSDPParamGroup) -> None:
        self.unit = unit
        self.is_running = self.has_run = False

    def __call__(self, module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
        if self.is_running:  # the call has led to forward
            return call(*args, **kwargs)
        untraced = autograd.untraced
        frame = untraced(_Frame, self, args, kwargs)
        try:
            output = call(*frame.args, **frame.kwargs)
        except BaseException:
            untraced(frame.close, True)
            raise
        return untraced(frame.finish, output)


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.lingering: dict[FSDPParamGroup, Call] = {}  # units of several modules, not all of which have run


_stack = _Stack()


class _Frame:
    """One running call of a sharded module. It closes the units that were opened on its behalf."""

    def __init__(self, state: FSDPState, args: Args, kwargs: Kwargs) -> None:
        unit, frames = state.unit, _stack.frames
        if not (frames or state.has_run):
            state.has_run = True
            note_neighbours(unit.modules[0], unit.params)
        if not (frames or unit.scope) and autograd.backward_id() is None:
            unit.adopt_late_parameters(autograd.is_recording())
        if not frames and unit.options.device != "cpu":
            given = args, kwargs
            args, kwargs = moved = uploaded(given, unit.options.device)
            carry_marks(given, moved)
        self.args, self.kwargs = _cast(unit, (args, kwargs), unit.options.input_dtype)
        self.forward: Forward = frames[-1].forward if frames else Forward(unit.family, unit)
        self._state = state
        self._calls: list[Call] = []
        self._hook: AbstractContextManager[object] | None = None
        frames.append(self)
        state.is_running = True
        try:
            if unit in _stack.lingering:
                self._calls.append(_stack.lingering.pop(unit))
            for needed in (*unit.tied_groups, unit):
                self.open(needed)
            # Our hook would hide one that is already active: an outer frame's, or that of a recompute.
            if any(call.regathers for call in self._calls) and not autograd.is_swapping():
                self._hook = autograd.swap_saved(self.forward.swap)
                self._hook.__enter__()
        except BaseException:
            self.close(True)
            raise

    def open(self, unit: FSDPParamGroup) -> None:
        if unit.scope:
            unit.scope.link()
        if unit.parameters and not unit.unsharded.is_open:
            self._calls.append(self.forward.pre_forward(unit, self._inputs_need_gradients))

    def finish(self, output: object) -> object:
        self.close(False)
        if not _stack.frames and self._state.unit.options.device != "cpu":
            self.forward.prefetch_from(output, (self.args, self.kwargs))
        return _cast(self._state.unit, output, self._state.unit.options.output_dtype)

    def close(self, failed: bool) -> None:
        unit, calls, frames = self._state.unit, self._calls, _stack.frames
        self._state.is_running = False
        frames.pop()
        if self._hook:
            self._hook.__exit__(None, None, None)
        if len(unit.modules) > 1 and not failed:
            for call in [call for call in calls if call.unit is unit]:
                call.modules_to_run -= 1
                if call.modules_to_run:
                    _stack.lingering[unit] = call
                    calls.remove(call)
        while _stack.lingering and not frames:
            calls.append(_stack.lingering.popitem()[1])
        try:
            while calls:
                self.forward.post_forward(calls.pop(), failed=failed)
        finally:
            while calls:
                self.forward.post_forward(calls.pop(), failed=True)
        if failed and unit.scope:
            unit.scope.unlink()
        if not (failed or frames):
            self.forward.end()

    def _inputs_need_gradients(self) -> bool:
        return any(map(autograd.requires_grad, tree_leaves((self.args, self.kwargs))))


def look_up(parameter: FSDPParam) -> Tensor:
    """What `module.weight` gives while its unit is closed: the whole weight if we can gather it, else the shard."""
    unit = group_of(parameter)
    if not (_stack.frames or unit.unsharded.for_user or unit.unsharded.is_open or autograd.backward_id() is not None):
        autograd.untraced(_refuse_lone_call, parameter)
        return parameter.shard
    weight: Tensor = autograd.untraced(_lent_weight, parameter)
    return weight


def _lent_weight(parameter: FSDPParam) -> Tensor:
    unit, weight = group_of(parameter), _whole_weight(parameter)
    unit.params.lookups += 1
    if (held := unit.unsharded.for_user) and not _stack.frames and autograd.backward_id() is None:
        held.loans().lend(unit.parameters.index(parameter), weight)
    return weight


def _refuse_lone_call(parameter: FSDPParam) -> None:
    """A part of a unit, called alone, would compute with shards. A hook on each part would slow every forward."""
    unit, frame = group_of(parameter), inspect.currentframe()
    unit.params.lookups += 1
    names = ("forward", modules.forward_name)
    for _ in range(_CALLERS):
        if frame is None:
            return
        if frame.f_code.co_name in names:
            module = frame.f_locals.get("self")
            if any(attributes is getattr(module, "__dict__", None) for attributes, _, _ in unit.unsharded.sites):
                raise RuntimeError(
                    f"This {type(module).__name__} was called outside every sharded forward, where '{parameter.name}' "
                    f"of {unit.options.label} is only this rank's shard. Apply fully_shard to it too, or to the "
                    "module that calls it, such as PEFT's wrapper. Or call it inside `with gathered(model):`, or name "
                    "the method that calls it to register_fsdp_forward_method."
                )
        frame = frame.f_back


def _whole_weight(parameter: FSDPParam) -> Tensor:
    unit = group_of(parameter)
    if _stack.frames:
        _stack.frames[-1].open(unit)
    elif unit.scope:
        unit.scope.link()
    index = unit.parameters.index(parameter)
    if unit.unsharded.is_open:
        return unit.unsharded.read(index)
    backward = current_backward()
    if not autograd.is_recording():
        if held := unit.unsharded.for_user:
            return held.weights()[index]
        return (backward.hold(unit).weights if backward else unit.params.shards)[index]
    # A recompute inside a unit, or a use after `unshard`: no frame will close this call.
    if not (weights := (kept := unit.unsharded.for_backward) and kept.recorded):
        forward = Forward([unit])
        call = forward.pre_forward(unit)
        weights = call.weights
        forward.post_forward(call)
        if backward:
            backward.hold(unit).recorded = weights
    return weights[index]


def _cast(unit: FSDPParamGroup, value: V, dtype: str | None) -> V:
    if dtype is None:
        return value
    return tree_map(lambda t: ops.cast(t, dtype) if memory.dtype_name(t) in FLOAT_DTYPES else t, value)
