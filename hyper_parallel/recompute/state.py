"""What a replay starts from: the block's arguments and its own state, as the first forward saw them."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory, modules
from hyper_parallel.platform.api.device import OffloadedTensor
from hyper_parallel.platform.common import replay
from hyper_parallel.platform.common.tree import tree_map
from hyper_parallel.platform.common.walk import join_names, named_modules

# Kernels such as BatchNorm's write without telling the version counter, so state up to this size is always copied.
ALWAYS_COPIED = 1 << 16


class _Input:
    """One tensor: dropped by the block around this one, offloaded to the host, or simply held."""

    def __init__(self, tensor: Tensor, swap: bool, earlier: Inputs | None) -> None:
        self.shape = tuple(tensor.shape)
        self.requires_grad, self.version = autograd.requires_grad(tensor), memory.version(tensor)
        self.source = weakref.ref(tensor)
        self.held: Tensor | None = None
        self.offloaded: OffloadedTensor | None = None
        self.from_outer: Callable[[], Tensor] | None = None
        if replay.current_pass() is not None:
            self.from_outer = replay.saved(tensor)
            return
        # Tables and masks need no gradient. Every block shares them, so a copy would free nothing.
        if swap and self.requires_grad:
            self.offloaded = (earlier and earlier.offloaded_copy_of(tensor)) or get_platform().device.offload(tensor)
        if self.offloaded is None:
            self.held = tensor

    def restore(self, block: str) -> Tensor:
        if self.held is None:
            reload = self.offloaded.reload if self.offloaded else self.from_outer
            assert reload is not None
            return autograd.stand_in(reload(), self.requires_grad)
        if memory.version(self.held) != self.version:
            raise RuntimeError(
                f"An input of {block}, of shape {self.shape}, has been modified by an inplace operation, so the block "
                "cannot be recomputed from it. Use the out-of-place form of that operation."
            )
        return autograd.stand_in(self.held, True) if self.requires_grad else self.held


class Inputs:
    _last_swapped: Callable[[], Inputs | None] = staticmethod(lambda: None)

    def __init__(self, arguments: object, swap: bool) -> None:
        self._tensors: dict[int, _Input] = {}
        self._earlier = Inputs._last_swapped if swap else lambda: None

        def keep(value: Tensor) -> _Input:
            if id(value) not in self._tensors:
                self._tensors[id(value)] = _Input(value, swap, self._earlier())
            return self._tensors[id(value)]

        # The containers are copies, so a replay that appends to a list does not reach the caller's.
        self._arguments = tree_map(keep, arguments, copies=True)
        if any(kept.offloaded for kept in self._tensors.values()):
            Inputs._last_swapped = weakref.ref(self)

    def includes(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors and self._tensors[id(tensor)].source() is tensor

    def offloaded_copy_of(self, tensor: Tensor) -> OffloadedTensor | None:
        """An encoder's output goes to every decoder block, and needs one host copy only."""
        if self.includes(tensor) and self._tensors[id(tensor)].version == memory.version(tensor):
            return self._tensors[id(tensor)].offloaded
        return None

    def restore(self, block: str) -> Any:
        """The arguments again. Those of the block that backward comes to next start on their way."""
        tensors = {id(kept): kept.restore(block) for kept in self._tensors.values()}
        if earlier := self._earlier():
            for kept in earlier._tensors.values():
                if kept.offloaded:
                    kept.offloaded.prefetch()
        return tree_map(lambda kept: tensors[id(kept)], self._arguments, _Input, copies=True)


class State:
    """`steady` names the large buffers, such as masks, that an earlier call left alone. They are not copied again."""

    def __init__(self, block: Module, steady: dict[str, bool]) -> None:
        self._steady = steady
        self._modes: list[tuple[Module, object]] = []
        self._copies: list[tuple[Module, dict[str, Tensor | None], str, Tensor]] = []
        self._constant: list[tuple[str, Tensor, int]] = []
        self._on_trial: list[tuple[str, dict[str, Tensor | None], str, Tensor]] = []
        copies = {}
        for prefix, module in named_modules(modules, block):
            self._modes.append((module, vars(module).get("training")))
            copied = set()
            for table in modules.state_tables(module):
                for key, tensor in table.items():
                    if tensor is None or autograd.requires_grad(tensor) or layout_of(tensor):
                        continue
                    name, large = join_names(prefix, key), math.prod(tensor.shape) > ALWAYS_COPIED
                    if large and steady.get(name):
                        self._constant.append((name, tensor, memory.version(tensor)))
                        continue
                    if id(tensor) not in copies:
                        copies[id(tensor)] = memory.copy(tensor)
                    copied.add(key)
                    self._copies.append((module, table, key, copies[id(tensor)]))
                    if large and name not in steady:
                        self._on_trial.append((name, table, key, copies[id(tensor)]))
            for key, parameter in modules.parameter_table(module).items():
                if parameter is not None and key not in copied:
                    self._constant.append((join_names(prefix, key), parameter, memory.version(parameter)))

    def after_forward(self) -> None:
        while self._on_trial:
            name, table, key, before = self._on_trial.pop()
            now = table[key]
            same = now is not None and memory.to_numpy(now).tobytes() == memory.to_numpy(before).tobytes()
            self._steady[name] = same
            if same and now is not None:
                self._constant.append((name, now, memory.version(now)))
                self._copies = [entry for entry in self._copies if entry[3] is not before]

    @contextlib.contextmanager
    def rewound(self, block: str) -> Iterator[None]:
        for name, tensor, version in self._constant:
            if memory.version(tensor) != version:
                self._steady[name] = False
                raise RuntimeError(
                    f"'{name}' of {block} has been modified by an inplace operation since its forward began, so the "
                    "block cannot be recomputed. Change it after backward, or outside the recomputed block."
                )
        undo: list[tuple[dict[str, Any], str, Any]] = []
        for module, training in self._modes:
            attributes, parameters = vars(module), modules.parameter_table(module)
            # Such as an auxiliary loss: the replay's belongs to a graph that nobody differentiates.
            undo += [(attributes, k, v) for k, v in attributes.items() if memory.is_tensor(v) and k not in parameters]
            if attributes.get("training") is not training:
                undo.append((attributes, "training", attributes["training"]))
                attributes["training"] = training
        scratch: dict[int, Tensor] = {}
        for module, table, key, before in self._copies:
            if id(before) not in scratch:
                copy = memory.copy(before)
                is_parameter = table is modules.parameter_table(module)
                scratch[id(before)] = modules.new_parameter(copy, False) if is_parameter else copy
            undo.append((table, key, dict.get(table, key)))
            table[key] = scratch[id(before)]
        try:
            yield
        finally:
            for holder, key, value in undo:
                holder[key] = value
