"""Selective recompute: a layer that multiplies by a weight keeps its output, and a replay steps over it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory, modules
from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.platform.common.walk import named_modules, named_parameters


def costly_layers(block: Module) -> Iterator[Module]:
    """The innermost modules of a block that own a matrix or a kernel: linear layers, convolutions, experts."""
    for name, module in named_modules(modules, block):
        own = [parameter for _, parameter in modules.parameter_table(module).items() if parameter is not None]
        below = (parameter for _, child in modules.children(module) for parameter in named_parameters(modules, child))
        if name and any(parameter.ndim > 1 for parameter in own) and not any(below):
            yield module


class KeptLayer:
    """One call of such a layer.

    What it saves for backward is mostly its input and its weight. Those are noted by position and taken from the
    replay, so neither stays in memory and a sharded weight is still freed. Anything else that it saves is kept.
    """

    def __init__(self, module: Module, arguments: object) -> None:
        operands = self._operands(module, arguments)
        self._keys = [memory.storage_key(operand) for operand in operands]
        self._locations = [memory.locate(operand) for operand in operands]
        self._saved: list[tuple[int | None, Any]] = []
        self._unsettled: list[tuple[Tensor, int]] = []
        self._alive = operands  # so that no other tensor takes one of those addresses
        self._output: Tensor | None = None

    def note_saved(self, tensor: Tensor) -> None:
        key = memory.storage_key(tensor)
        if key and key in self._keys:
            self._saved.append((self._keys.index(key), memory.locate(tensor)))
        else:
            self._saved.append((None, memory.alias(tensor)))
            self._unsettled.append((tensor, memory.version(tensor)))

    def note_output(self, output: Tensor, remembered: int) -> None:
        self._alive = []
        if memory.storage_key(output) in self._keys:
            return self._forget()  # it passed an operand through, perhaps changed in place
        self._output, self._requires_grad = memory.alias(output), autograd.requires_grad(output)
        self._version, self._rng_state = memory.version(self._output), get_platform().device.rng_state()
        self.remembered = remembered
        self._unsettled.append((output, memory.version(output)))

    def settle(self) -> None:
        """At the block's end. On MindSpore only the originals know their versions, but they would leak the graph."""
        if any(memory.version(tensor) != version for tensor, version in self._unsettled):
            self._forget()
        self._unsettled = []

    def skip(self, module: Module, arguments: object, save: Callable[[Tensor], object]) -> Tensor | None:
        """The layer's output, after saving what the layer would. None if it has to run after all."""
        if self._output is None or memory.version(self._output) != self._version:
            return None
        operands = self._operands(module, arguments)
        if [memory.locate(operand) for operand in operands] != self._locations:
            return None
        for position, detail in self._saved:
            save(detail if position is None else memory.view_at(operands[position], detail))
        get_platform().device.set_rng_state(self._rng_state)
        return autograd.stand_in(self._output, self._requires_grad)

    def _forget(self) -> None:
        self._output, self._saved = None, []

    def _operands(self, module: Module, arguments: object) -> list[Tensor]:
        # By attribute: that gives the whole weight of a sharded module.
        weights = [getattr(module, key) for key in list(modules.parameter_table(module))]
        return tree_leaves((arguments, weights), into_objects=2)
