"""What happens around each call of a sharded module, and when one of its weights is looked up."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from hyper_parallel.fsdp.backward import current_backward
from hyper_parallel.fsdp.forward import Forward
from hyper_parallel.fsdp.parameter import ShardedParameter
from hyper_parallel.fsdp.trace import Call
from hyper_parallel.fsdp.unit import Unit
from hyper_parallel.platform.api import Tensor
from hyper_parallel.platform.common.tree import map_tensors
from hyper_parallel.transport.arrays import FLOAT_DTYPES

_CALLERS = 14  # how far up the stack a forward may be from its lookup of a weight


class Entry:
    """A sharded module's way into its unit."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.is_running = False

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_running:  # the call has led to forward
            return function(*args, **kwargs)
        untraced = self.unit.platform.autograd.untraced
        frame = untraced(_Frame, self, args, kwargs)
        try:
            output = function(*frame.args, **frame.kwargs)
        except BaseException:
            untraced(frame.close, True)
            raise
        return untraced(frame.finish, output)


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.lingering: dict[Unit, Call] = {}  # units of several modules, not all of which have run


_stack = _Stack()


class _Frame:
    """One running call of a sharded module. It closes the units that were opened on its behalf."""

    def __init__(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        unit, frames = entry.unit, _stack.frames
        self.args, self.kwargs = _cast(unit, (args, kwargs), unit.input_dtype)
        self.forward: Forward = frames[-1].forward if frames else Forward(unit.family, unit)
        self._entry = entry
        self._calls: list[Call] = []
        self._hook: AbstractContextManager[object] | None = None
        frames.append(self)
        entry.is_running = True
        try:
            if unit in _stack.lingering:
                self._calls.append(_stack.lingering.pop(unit))
            for needed in (*unit.lenders, unit):
                self.open(needed)
            autograd = unit.platform.autograd
            # Our hook would hide one that is already active: an outer frame's, or that of a recompute.
            if any(call.regathers for call in self._calls) and not autograd.is_swapping():
                self._hook = autograd.swap_saved(self.forward.swap)
                self._hook.__enter__()
        except BaseException:
            self.close(True)
            raise

    def open(self, unit: Unit) -> None:
        if unit.scope:
            unit.scope.link()
        if unit.shards and not unit.is_open:
            self._calls.append(self.forward.open(unit, self._inputs_need_gradients))

    def finish(self, output: Any) -> Any:
        self.close(False)
        return _cast(self._entry.unit, output, self._entry.unit.output_dtype)

    def close(self, failed: bool) -> None:
        unit, calls, frames = self._entry.unit, self._calls, _stack.frames
        self._entry.is_running = False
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
                self.forward.close(calls.pop(), failed=failed)
        finally:
            while calls:
                self.forward.close(calls.pop(), failed=True)
        if failed and unit.scope:
            unit.scope.unlink()
        if not (failed or frames):
            self.forward.end()

    def _inputs_need_gradients(self) -> bool:
        platform, answers = self._entry.unit.platform, []

        def ask(tensor: Tensor) -> Tensor:
            answers.append(platform.autograd.requires_grad(tensor))
            return tensor

        map_tensors(platform.memory, ask, (self.args, self.kwargs))
        return any(answers)


def look_up(parameter: ShardedParameter) -> Tensor:
    """What `module.weight` gives while its unit is closed: the whole weight if we can gather it, else the shard."""
    unit = parameter.unit
    autograd = unit.platform.autograd
    if not (_stack.frames or unit.held or unit.is_open or autograd.backward_id() is not None):
        autograd.untraced(_refuse_lone_call, parameter)
        return parameter.shard
    weight: Tensor = autograd.untraced(_whole_weight, parameter)
    return weight


def _refuse_lone_call(parameter: ShardedParameter) -> None:
    """A part of a unit, called alone, would compute with shards. A hook on each part would slow every forward."""
    unit, frame = parameter.unit, inspect.currentframe()
    names = ("forward", unit.platform.modules.forward_name)
    for _ in range(_CALLERS):
        if frame is None:
            return
        if frame.f_code.co_name in names:
            module = frame.f_locals.get("self")
            if any(attributes is getattr(module, "__dict__", None) for attributes, _, _ in unit.sites):
                raise RuntimeError(
                    f"This {type(module).__name__} was called outside every sharded forward, where '{parameter.name}' "
                    f"of {unit.label} is only this rank's shard. Apply fully_shard to it too, call it inside `with "
                    "gathered(model):`, or name the method that calls it to register_fsdp_forward_method."
                )
        frame = frame.f_back


def _whole_weight(parameter: ShardedParameter) -> Tensor:
    unit = parameter.unit
    if _stack.frames:
        _stack.frames[-1].open(unit)
    elif unit.scope:
        unit.scope.link()
    index = unit.parameters.index(parameter)
    if unit.is_open:
        weight: Tensor = next(attributes[name] for attributes, name, at in unit.sites if at == index)
        return weight
    if not unit.platform.autograd.is_recording():
        backward = current_backward()
        return (unit.held.weights() if unit.held else backward.weights(unit) if backward else unit.shards)[index]
    # A recompute inside a unit, or a use after `unshard`: no frame will close this call.
    if unit.lent is None:
        forward = Forward([unit])
        call = forward.open(unit)
        weights = call.weights
        forward.close(call)
        if current_backward() is None:
            return weights[index]
        unit.lent = weights
    return unit.lent[index]


def _cast(unit: Unit, value: Any, dtype: str | None) -> Any:
    if dtype is None:
        return value
    memory, ops = unit.platform.memory, unit.platform.ops
    return map_tensors(memory, lambda t: ops.cast(t, dtype) if memory.dtype_name(t) in FLOAT_DTYPES else t, value)
