"""Notices parameters that should be equal on a mesh's ranks and move apart, which is how most gaps in a plan show."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from hyper_parallel.core.callers import outermost
from hyper_parallel.core.replicas import differs, fingerprint, folded
from hyper_parallel.core.style import Change, Site
from hyper_parallel.core.wrap import Method, forward_name, wrap_forward
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.errors import RankDivergenceError
from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory, modules, ops
from hyper_parallel.platform.common.replay import is_replaying
from hyper_parallel.platform.common.transfers import check_later
from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.platform.common.walk import named_modules, named_parameters
from hyper_parallel.transport.arrays import FLOAT_DTYPES, Array

SAMPLE = 1024  # elements of each parameter
_PATIENCE = 15  # forwards. A backward may also pass the watched module by
_WATCH = "_hyper_parallel_watch"


def watch_drift(root: Module, mesh: DeviceMesh, changes: Sequence[tuple[Site, Change]], shares_samples: bool) -> None:
    wrapped = [site.module for site, change in changes if change.around is not None]
    plain = [] if shares_samples else [s.module for s, _ in changes if forward_name(s.module) not in vars(s.module)]
    for module in (wrapped or plain)[:1]:
        wrap_forward(module, DriftWatch(root, mesh, shares_samples))


class DriftWatch:
    """Goes around one module of a plan. It compares the ranks in its calls 1, 2, 4, 8 and so on.

    The count starts again when the model gains a module or a parameter. Ranks that read different samples are
    compared at their first recorded forward, and again once there has been a backward. So it does not matter who
    reduces their gradients, only that someone does.
    """

    def __init__(self, root: Module, mesh: DeviceMesh, shares_samples: bool) -> None:
        self._root, self._mesh, self._shares_samples = weakref.ref(root), mesh, shares_samples
        self._calls, self._size = 0, 0
        self._awaits_backward = not shares_samples
        self._sizes = {name: math.prod(memory.shape_of(p)) for name, p in named_parameters(modules, root)}
        self._tables: list[Collection[object]] = []
        self._parents: list[weakref.ref[Module]] = []
        self._children: list[int] = []
        self._apart: set[str] = set()  # outside the plan or cut by the user, and not equal from the start
        self._seen: set[str] = set()

    def __deepcopy__(self, memo: dict[int, object]) -> DriftWatch:
        root = self._root()
        if id(root) not in memo:
            return self
        twin = object.__new__(DriftWatch)  # the root's copy is not filled in yet
        vars(twin).update(vars(self), _root=weakref.ref(memo[id(root)]), _calls=0, _apart=set(), _seen=set())
        return twin

    def __call__(self, module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
        autograd.untraced(self._count)
        output = call(*args, **kwargs)
        if self._awaits_backward:
            autograd.untraced(self._await_backward, output)
        return output

    def _await_backward(self, output: object) -> None:
        if autograd.is_recording() and not is_replaying():
            live = [tensor for tensor in tree_leaves(output) if autograd.requires_grad(tensor)]
            for tensor in live:
                autograd.before_backward(tensor, partial(setattr, self, "_awaits_backward", False))
            self._awaits_backward = bool(live) and self._calls < _PATIENCE

    def _count(self) -> None:
        if is_replaying() or autograd.backward_id() is not None or (root := self._root()) is None:
            return
        if not (self._calls or self._shares_samples or autograd.is_recording()):
            return
        self._calls = self._calls + 1 if self._calls and self._outline() == (self._size, self._children) else 1
        if self._calls == 1 or (self._calls.bit_count() == 1 and not self._awaits_backward):
            # The model may have been put inside another since, as under a new head.
            model, ranks = outermost(root), self._mesh.get_group().ranks
            if vars(model).setdefault(f"{_WATCH} {ranks} {self._shares_samples}", self) is not self:
                return  # each block may have had a plan of its own
            members = [module for _, module in named_modules(modules, model)]
            self._tables = [modules.parameter_table(module).keys() for module in members]
            self._parents = [weakref.ref(module) for module in members if any(modules.children(module))]
            self._size, self._children = self._outline()
            self._compare(model, root)

    def _outline(self) -> tuple[int, list[int]]:
        parents = [parent for reference in self._parents if (parent := reference()) is not None]
        return sum(map(len, self._tables)), [id(child) for parent in parents for _, child in modules.children(parent)]

    def _compare(self, model: Module, root: Module) -> None:
        ranks, device = self._mesh.get_group().ranks, self._mesh.device_type
        shared = {name: p for name, p in named_parameters(modules, model) if self._is_shared(p)}
        if not shared:
            return
        inside = {id(p) for name, p in named_parameters(modules, root) if not self._is_cut_by_hand(name, p)}
        # A tensor-parallel plan has made its own replicas equal, and they have one shape.
        samples = [
            _leading(p, device) if self._is_replica(p) else folded(p, layout_of(p), device) for p in shared.values()
        ]
        notes = [(name, self._is_replica(p), id(p) in inside or self._is_replica(p)) for name, p in shared.items()]
        ends = np.cumsum([sample.shape[0] for sample in samples])
        group, own = get_platform().comm.group(ranks, device, "checks"), ops.cat(samples, 0)
        tables = group.all_gather([own], [(len(ranks), own.shape[0])], "comparing replicated parameters")()
        check_later(partial(self._check, notes, ends), tables)

    def _is_cut_by_hand(self, name: str, parameter: Tensor) -> bool:
        return layout_of(parameter) is None and math.prod(parameter.shape) * self._mesh.size() == self._sizes.get(name)

    def _is_replica(self, parameter: Tensor) -> bool:
        layout = layout_of(parameter)
        splits = layout.splits if layout and self._shares_samples else ()
        return any(split.dim is None and split.mesh == self._mesh for split in splits)

    def _is_shared(self, parameter: Tensor) -> bool:
        """Whether other ranks of the mesh should hold the same values, with nothing of ours to keep them so."""
        layout = layout_of(parameter)
        if memory.device_of(parameter) == "meta":
            return False
        if self._is_replica(parameter):
            return layout is not None and layout.local_count > 0
        if not autograd.requires_grad(parameter) or (layout is None and not memory.storage_key(parameter)):
            return False  # frozen, or another tool's wrapper around its shard
        return layout is None or not _spans(layout, self._mesh)

    def _check(self, notes: Sequence[tuple[str, bool, bool]], ends: Array, table: Array) -> None:
        for (name, is_replica, is_inside), values in zip(notes, np.split(table, ends[:-1], 1)):
            parts = [values] if is_replica else [values[values[:, 0] == box, 1:] for box in set(values[:, 0])]
            if name not in self._apart and any(map(differs, parts)):
                if not is_inside and name not in self._seen:
                    self._apart.add(name)
                else:
                    raise RankDivergenceError(self._explained(name, is_replica))
            self._seen.add(name)

    def _explained(self, name: str, is_replica: bool) -> str:
        ranks, is_new = list(self._mesh.get_group().ranks), name not in self._seen
        if not self._shares_samples:
            cause = "from the start" if is_new else "now that it has been trained"
            return (
                f"'{name}' should be the same on the context- or expert-parallel ranks {ranks}, but it differs {cause}."
                " Apply fully_shard to the whole model, over a mesh that includes these ranks: that gives them the "
                "first rank's values, and reduces their gradients. Or seed them alike and reduce those yourself."
            )
        start = f"'{name}' should be the same on the tensor-parallel ranks {ranks}, but it differs."
        if is_replica:
            return (
                f"{start} Give them the same samples, and the same seed if the model draws random numbers. If its "
                "module sees only a rank's tokens or heads, as a norm after a column-wise layer does, give that "
                "module SequenceParallel, which sums its gradients."
            )
        return (
            f"{start} It was not in the module when the plan was applied, so nothing "
            f"{'gives the ranks equal values' if is_new else 'sums its gradients'}. Add it before parallelize_module, "
            "and give it a style if it sees only a rank's tokens or features."
        )


def _spans(layout: Layout, mesh: DeviceMesh) -> bool:
    """Whether the splits surely reach all of a mesh's ranks. Otherwise the values decide."""
    own, here = set(mesh.mesh.tolist()), mesh.get_rank()
    reached = {here}
    for split in layout.splits:
        reached = {rank + other - here for rank in reached for other in split.mesh.mesh.tolist()}
    return own <= reached


def _leading(parameter: Tensor, device: str) -> Tensor:
    count = min(SAMPLE, math.prod(memory.shape_of(parameter)))
    if memory.device_of(parameter) == "cpu" or memory.dtype_name(parameter) not in FLOAT_DTYPES:
        return memory.from_numpy(fingerprint(parameter, count, count).astype(np.float32), device)
    return ops.cast(memory.alias(memory.contiguous(parameter), (count,)), "float32")
