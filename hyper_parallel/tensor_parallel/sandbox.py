"""Runs a block once more without leaving a trace: in its state, its arguments, its hooks or the generators."""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory, modules
from hyper_parallel.platform.common import replay
from hyper_parallel.platform.common.lengths import unrecorded_cuts
from hyper_parallel.platform.common.walk import join_names, named_modules

V = TypeVar("V")
_LONGEST = 4096  # a longer container holds data, and not a block's state
_LARGEST_STATISTIC = 1 << 16
_STATE_DEPTH, _ARGUMENT_DEPTH = 3, 8


class _Rehearsal:
    """As in a recompute, our own layers skip their side effects."""

    replaying = True

    def remembered(self, make: Callable[[], V]) -> V:
        return make()

    def saved(self, tensor: V) -> Callable[[], V]:
        return lambda: tensor


@contextlib.contextmanager
def sandboxed(
    members: Sequence[Module], arguments: V, copy: Callable[[Tensor], Tensor], moved: list[object]
) -> Iterator[V]:
    """Inside, the modules and the yielded arguments hold a `copy` of each tensor. All else is put back afterwards.

    `moved` gets the generators that were drawn from, other than the framework's default ones.
    """
    device = get_platform().device
    with contextlib.ExitStack() as undo:
        for context in (autograd.no_grad(), replay.running(_Rehearsal()), unrecorded_cuts()):
            undo.enter_context(context)
        undo.callback(device.set_rng_state, device.rng_state())
        lender = _Lender(undo, copy, moved)
        lender.lend_generator(random.getstate, random.setstate)
        lender.lend_generator(np.random.get_state, np.random.set_state)
        lent: V = lender.lend(arguments, _ARGUMENT_DEPTH)
        for module in members:
            lender.lend_module(module)
            kind: type = type(module)
            undo.callback(object.__setattr__, module, "__class__", kind)
            object.__setattr__(module, "__class__", _without_hooks(kind))
        yield lent


def held_by(block: Module) -> dict[str, object]:
    """What a call may leave on a block's modules, by name. Call it inside the sandbox."""
    held: dict[str, object] = {}
    for path, module in named_modules(modules, block):
        own, parameters = _attributes(module), modules.parameter_table(module)
        for table in modules.state_tables(module):
            own = {key: value for key, value in own.items() if value is not table}
            own.update(table.items() if table is not parameters else ())
        own.update((key, memory.copy(tensor)) for key, tensor in _statistics(module))
        held.update((f"its attribute '{join_names(path, key)}'", value) for key, value in own.items())
    return held


def values_in(roots: Mapping[str, object]) -> Iterator[tuple[str, Tensor | float]]:
    """The tensors and floats in containers and plain objects, each named by the way to it."""
    queue: deque[tuple[str, str, Any, int]] = deque((name, "", root, _ARGUMENT_DEPTH) for name, root in roots.items())
    seen = set()
    while queue:
        name, path, value, depth = queue.popleft()
        if isinstance(value, float) or (memory.is_tensor(value) and _has_own_values(value)):
            yield f"{name} at {path}" if path else name, value
        elif depth and id(value) not in seen and not (memory.is_tensor(value) or _is_opaque(value)):
            seen.add(id(value))
            queue.extend((name, path + step, item, depth - 1) for step, item in _steps(value))


def _steps(value: object) -> list[tuple[str, object]]:
    if isinstance(value, tuple | list | dict | deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", item) for key, item in items] if len(value) <= _LONGEST else []
    state = getattr(value, "__dict__", None)
    return [(f".{key}", item) for key, item in state.items()] if isinstance(state, dict) else []


class _Lender:
    """Containers and objects are changed in place, since others may refer to them, as all layers do to one cache."""

    def __init__(self, undo: contextlib.ExitStack, copy: Callable[[Tensor], Tensor], moved: list[object]) -> None:
        self._undo, self._copy, self._moved = undo, copy, moved
        self._seen: dict[int, tuple[object, object]] = {}

    def lend_generator(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        def restore(before: object) -> None:
            if _as_bytes(get()) != _as_bytes(before):
                self._moved.append(get)
                put(before)

        self._undo.callback(restore, get())

    def lend_module(self, module: Module) -> None:
        state = vars(module)
        self._undo.callback(_refill, state, dict(state))
        for key, value in _attributes(module).items():
            state[key] = self.lend(value, _STATE_DEPTH)
        for _, tensor in _statistics(module):
            self._undo.callback(memory.write, tensor, memory.copy(tensor))

    def lend(self, value: Any, depth: int) -> Any:
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value
            self._seen[id(value)] = value, self._lent(value, depth)
        return self._seen[id(value)][1]

    def _lent(self, value: Any, depth: int) -> Any:
        if memory.is_tensor(value):
            return self._copy(value) if _has_own_values(value) else value
        if not depth or _is_opaque(value):
            return value
        if isinstance(value, tuple | list | dict | set | deque):
            return self._lent_container(value, depth) if len(value) <= _LONGEST else value
        if hasattr(type(value), "get_state") and hasattr(type(value), "set_state"):  # a generator of its own
            self.lend_generator(value.get_state, value.set_state)
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self.lend_generator(lambda: bits.state, functools.partial(setattr, bits, "state"))
        elif isinstance(state := getattr(value, "__dict__", None), dict):
            self._lent_container(state, depth)
        return value

    def _lent_container(self, value: Any, depth: int) -> Any:
        if isinstance(value, tuple):
            items = [self.lend(item, depth - 1) for item in value]
            return value if _are_same(items, value) else getattr(value, "_make", type(value))(items)
        before: Any = dict(value) if isinstance(value, dict) else list(value)
        self._undo.callback(_refill, value, before)
        if isinstance(value, dict):
            _refill(value, {key: self.lend(item, depth - 1) for key, item in before.items()})
        elif not isinstance(value, set):
            _refill(value, [self.lend(item, depth - 1) for item in before])
        return value


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, dict):
        for key in [key for key in container if key not in content]:
            del container[key]
        for key, item in content.items():
            if key not in container or container[key] is not item:
                container[key] = item
    elif not _are_same(list(container), content):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)


def _as_bytes(state: object) -> bytes:
    return memory.to_numpy(state).tobytes() if memory.is_tensor(state) else pickle.dumps(state)


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _is_opaque(value: object) -> bool:
    is_ours = type(value).__module__.startswith("hyper_parallel.")
    return is_ours or callable(value) or isinstance(value, types.ModuleType)


def _has_own_values(tensor: Tensor) -> bool:
    return not layout_of(tensor) and memory.device_of(tensor) != "meta"


def _attributes(module: Module) -> dict[str, object]:
    """But for its parameters, and what we keep there."""
    parameters = modules.parameter_table(module)
    pairs = [(key, value) for key, value in vars(module).items() if value is not parameters and key not in parameters]
    return {key: value for key, value in pairs if not key.startswith("_hyper_parallel")}


def _statistics(module: Module) -> list[tuple[str, Tensor]]:
    """MindSpore keeps running statistics as parameters."""
    parameters = modules.parameter_table(module)
    if not any(table is parameters for table in modules.state_tables(module)):
        return []
    return [(key, tensor) for key, tensor in parameters.items() if tensor is not None and _may_be_statistic(tensor)]


def _may_be_statistic(tensor: Tensor) -> bool:
    layout = layout_of(tensor)
    is_whole = layout is None or all(split.dim is None for split in layout.splits)
    return is_whole and not autograd.requires_grad(tensor) and 0 < math.prod(tensor.shape) <= _LARGEST_STATISTIC


@functools.cache
def _without_hooks(base: type) -> type:
    def call(self: Module, /, *args: object, **kwargs: object) -> object:
        return getattr(self, modules.forward_name)(*args, **kwargs)

    return type(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})
