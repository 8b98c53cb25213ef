"""Parameters that were added to a unit's modules after `fully_shard`, such as adapters or a new head.

They stay whole, since an optimizer may hold them by now. From their first forward with gradients, all ranks have the
first rank's values, and their gradients are reduced like the others.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from functools import partial

from hyper_parallel.core.grads import backward_stores_gradients, summed
from hyper_parallel.core.params import KEPT_EQUAL, owner_of
from hyper_parallel.dtensor.parts import broadcast
from hyper_parallel.fsdp.policies import FSDPOptions
from hyper_parallel.platform import Module, Tensor, autograd, guards, memory, modules, ops
from hyper_parallel.platform.common.walk import join_names


class LateParameters:
    def __init__(self, options: FSDPOptions, roots: Sequence[Module], boundary: type) -> None:
        """A module of the class `boundary` is another unit's."""
        self._options, self._roots, self._boundary = options, roots, boundary
        self._tables: list[Iterable[object]] = []  # live views
        self._seen: list[int] = []
        self._known = {id(parameter): parameter for _, parameter in self._scan()}
        self._frozen: list[tuple[str, Tensor]] = []
        self.held: dict[str, Tensor] = {}  # with sync off, where backward would only return it

    def adopt(self) -> None:
        """All ranks call it, before a forward with gradients."""
        if self._contents() != self._seen:
            found = [(name, p) for name, p in self._scan() if id(p) not in self._known and owner_of(p) is None]
            self._known.update((id(parameter), parameter) for _, parameter in found)
            self._frozen += {id(parameter): (name, parameter) for name, parameter in found}.values()
        for name, parameter in self._frozen and [pair for pair in self._frozen if autograd.requires_grad(pair[1])]:
            self._frozen = [pair for pair in self._frozen if pair[1] is not parameter]
            if not vars(parameter).get(KEPT_EQUAL) and owner_of(parameter) is None:
                self._replicate(name, parameter)

    def _contents(self) -> list[int]:
        return list(map(id, itertools.chain.from_iterable(self._tables)))

    def _scan(self) -> list[tuple[str, Tensor]]:
        found, stack, visited = [], [("", root) for root in self._roots], set()
        self._tables = []
        while stack:
            path, module = stack.pop()
            if id(module) not in visited:
                visited.add(id(module))
                table, children = modules.parameter_table(module), list(modules.children(module))
                self._tables += [dict.values(table), dict.values(modules.child_table(module))]
                found += [(join_names(path, name), p) for name, p in table.items() if p is not None]
                stack += [(join_names(path, n), c) for n, c in children if not isinstance(c, self._boundary)]
        self._seen = self._contents()
        return found

    def _replicate(self, name: str, parameter: Tensor) -> None:
        doing = f"sharing '{name}', which was added to {self._options.label} after fully_shard"
        with guards.unguarded():
            values = broadcast(parameter, self._options.mesh.axes, doing=doing)
            if values is not parameter:
                modules.set_data(parameter, memory.copy(values, memory.device_of(parameter)))
        vars(parameter)[KEPT_EQUAL] = True
        guards.watch_gradient(parameter, partial(self._reduce, name, weakref.ref(parameter)))

    def _reduce(self, name: str, parameter: weakref.ref[Tensor], grad: Tensor | None) -> Tensor | None:
        options, alive = self._options, parameter()
        if grad is None or alive is None or owner_of(alive):
            return None
        total = summed(self.held.pop(name, None), grad)
        if not (options.syncs_gradients and options.all_reduces) and not backward_stores_gradients():
            self.held[name] = total
            return memory.zeros(tuple(grad.shape), memory.dtype_name(grad), memory.device_of(grad))
        total = total if memory.device_of(total) == options.device else memory.copy(total, options.device)
        for axis in options.mesh.axes:
            (total,) = axis.get_group().all_reduce([total], f"reducing the gradient of '{name}'")()
        return memory.copy(ops.cast(total / options.divide_factor, memory.dtype_name(grad)), memory.device_of(grad))
