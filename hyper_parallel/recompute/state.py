"""A block's own state: a replay starts from what the first forward saw, and leaves no trace."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform.api import Module, Platform, Tensor
from hyper_parallel.platform.common.walk import join_names, named_modules

# Kernels such as BatchNorm's write without telling the version counter, so state up to this size is always copied.
ALWAYS_COPIED = 1 << 16


class State:
    """`steady` names the large buffers, such as masks, that an earlier call left alone. They are not copied again."""

    def __init__(self, platform: Platform, block: Module, steady: dict[str, bool]) -> None:
        self._platform, self._steady = platform, steady
        self._modes: list[tuple[Module, Any]] = []
        self._copies: list[tuple[Module, dict[str, Tensor | None], str, Tensor]] = []
        self._constant: list[tuple[str, Tensor, int]] = []
        self._on_trial: list[tuple[str, dict[str, Tensor | None], str, Tensor]] = []
        memory, copies = platform.memory, {}
        for prefix, module in named_modules(platform.modules, block):
            self._modes.append((module, vars(module).get("training")))
            copied = set()
            for table in platform.recompute.state_tables(module):
                for key, tensor in table.items():
                    if tensor is None or platform.autograd.requires_grad(tensor) or layout_of(tensor):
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
            for key, parameter in platform.modules.parameter_table(module).items():
                if parameter is not None and key not in copied:
                    self._constant.append((join_names(prefix, key), parameter, memory.version(parameter)))

    def after_forward(self) -> None:
        memory = self._platform.memory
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
        memory, modules = self._platform.memory, self._platform.modules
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
