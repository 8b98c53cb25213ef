"""Parameters that were added to a unit's modules after `fully_shard`, such as adapters or a new head.

They stay whole, since an optimizer may hold them by now. They move to the unit's device and compute in its dtype.
From their first forward with gradients, all ranks have the first rank's values, and their gradients are reduced like
the others.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from functools import partial

from hyper_parallel.core.grads import backward_stores_gradients, summed
from hyper_parallel.core.params import KEPT_EQUAL, owner_of
from hyper_parallel.core.wrap import Method, forward_name, wrap_forward, wrap_method, wrappers_of
from hyper_parallel.dtensor.parts import broadcast
from hyper_parallel.fsdp.policies import FSDPOptions
from hyper_parallel.platform import Module, Tensor, autograd, guards, memory, modules, ops
from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.platform.common.walk import join_names
from hyper_parallel.transport.arrays import FLOAT_DTYPES

_COMPUTE_DTYPE = "_hyper_parallel_compute_dtype"


class LateParameters:
    def __init__(self, options: FSDPOptions, roots: Sequence[Module], boundary: type) -> None:
        """A module of the class `boundary` is another unit's."""
        self._options, self._roots, self._boundary = options, roots, boundary
        self._tables: list[Iterable[object]] = []  # live views
        self._seen: list[int] = []
        self._known = {id(parameter): parameter for _, _, parameter in self._scan()}
        self._frozen: list[tuple[str, Tensor]] = []
        self.held: dict[str, Tensor] = {}  # with sync off, where backward would only return it

    def notice(self) -> None:
        """Before any forward. A rank may call it alone."""
        if self._contents() != self._seen:
            found = [(m, name, p) for m, name, p in self._scan() if id(p) not in self._known and owner_of(p) is None]
            self._known.update((id(parameter), parameter) for _, _, parameter in found)
            for module, _, parameter in found:
                self._place(module, parameter)
            if self._options.mesh.size() > 1:
                self._frozen += {id(parameter): (name, parameter) for _, name, parameter in found}.values()

    def adopt(self) -> None:
        """All ranks call it, before a forward with gradients."""
        self.notice()
        for name, parameter in self._frozen and [pair for pair in self._frozen if autograd.requires_grad(pair[1])]:
            self._frozen = [pair for pair in self._frozen if pair[1] is not parameter]
            if not vars(parameter).get(KEPT_EQUAL) and owner_of(parameter) is None:
                self._replicate(name, parameter)

    def _contents(self) -> list[int]:
        return list(map(id, itertools.chain.from_iterable(self._tables)))

    def _scan(self) -> list[tuple[Module, str, Tensor]]:
        found, stack, visited = [], [("", root) for root in self._roots], set()
        self._tables = []
        while stack:
            path, module = stack.pop()
            if id(module) not in visited:
                visited.add(id(module))
                table, children = modules.parameter_table(module), list(modules.children(module))
                self._tables += [dict.values(table), dict.values(modules.child_table(module))]
                found += [(module, join_names(path, name), p) for name, p in table.items() if p is not None]
                stack += [(join_names(path, n), c) for n, c in children if not isinstance(c, self._boundary)]
        self._seen = self._contents()
        return found

    def _place(self, module: Module, parameter: Tensor) -> None:
        device, dtype, buffers = self._options.device, self._options.param_dtype, modules.buffer_table(module)
        if memory.device_of(parameter) not in (device, "meta"):
            modules.set_data(parameter, memory.copy(parameter, device))
            buffers.update({name: memory.copy(b, device) for name, b in buffers.items() if b is not None})
        # Kernels want a norm's weights in the dtype of its statistics.
        if dtype and memory.dtype_name(parameter) in set(FLOAT_DTYPES) - {dtype} and not modules.statistics(module):
            vars(parameter)[_COMPUTE_DTYPE] = dtype
            if _casting in wrappers_of(module):
                return
            if (name := forward_name(module)) in vars(module):
                wrap_method(module, name, _casting)
            else:
                wrap_forward(module, _casting)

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


def _casting(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
    """A caller that has cast the input to a weight's own dtype, as PEFT does, gets that weight."""
    state, given = vars(module), [tensor for tensor in tree_leaves((args, kwargs)) if tensor.ndim]
    dtypes = {memory.dtype_name(tensor) for tensor in given[:1]}
    casts = {
        name: ops.cast(p, vars(p)[_COMPUTE_DTYPE])
        for name, p in modules.parameter_table(module).items()
        if p is not None and _COMPUTE_DTYPE in vars(p) and owner_of(p) is None and memory.dtype_name(p) not in dtypes
    }
    before = {name: state[name] for name in casts if name in state}
    state.update(casts)
    try:
        return call(*args, **kwargs)
    finally:
        for name in casts:
            del state[name]
        state.update(before)
