"""Dropout that does not depend on the layout: each rank takes its part of the mask that one process would draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hyper_parallel.core.style import Change, ParallelStyle, Site
from hyper_parallel.core.wrap import Method, wrap_forward, wrappers_of
from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.parts import broadcast
from hyper_parallel.dtensor.placements import Placement, Shard
from hyper_parallel.platform import Module, modules
from hyper_parallel.platform.common import collectives
from hyper_parallel.platform.common.collectives import resized, zeros_like
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.tensor_parallel import edges
from hyper_parallel.tensor_parallel.layers import facts_of

_PLANNED = "_hyper_parallel_dropout_planned"


class ParallelDropout(ParallelStyle):
    """For a dropout module whose input lies as `input_layouts`, by default replicated."""

    def __init__(self, *, input_layouts: Placement | Sequence[Placement] | None = None) -> None:
        self.input_layout = edges.one_placement(input_layouts, edges.REPLICATE, "input_layouts")

    def plan(self, site: Site) -> Change:
        if not is_dropout(site.module):
            raise TypeError(
                f"ParallelDropout is for dropout modules, but {site.label} is a {type(site.module).__name__}."
            )
        mesh, group, label = site.mesh, site.mesh.get_group(), f"the input of {site.label}"

        def around(module: Module, call: Method, value: object, /, *args: object, **kwargs: object) -> object:
            if not _is_active(module):
                return value
            held = edges.placed(value, self.input_layout, mesh, label)
            runs, shape = held.runs(group, label), tuple(held.local.shape)
            if isinstance(held.placement, Shard):
                shape = resized(shape, held.placement.dim, runs[-1].stop)
            # Every rank draws, so that generators stay in step; one rank's draw counts, in case their seeds differ.
            mask = broadcast(call(zeros_like(held.local, shape) + 1, *args, **kwargs), [mesh], 0)
            if isinstance(held.placement, Shard):
                mask = collectives.split(mask, held.placement.dim, runs[group.index])
            dropped = edges.Placed(held.local * mask, held.placement, runs)
            return edges.handed_over(dropped, mesh, not isinstance(value, DTensor), label)

        return Change(around=around, finish=lambda: vars(site.module).update({_PLANNED: True}))


class SharedDropout(ParallelStyle):
    """For a dropout module in a model whose plan looks after the generators itself."""

    def plan(self, site: Site) -> Change:
        return Change(finish=lambda: vars(site.module).update({_PLANNED: True}))


def is_dropout(module: Module) -> bool:
    facts = facts_of(module)
    return facts is not None and facts.kind == "dropout"


def _is_active(module: Any) -> bool:
    facts = facts_of(module)
    return facts is not None and facts.rate > 0 and bool(module.training)


class _Guard:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, module: Module, call: Method, /, *args: Any, **kwargs: object) -> object:
        if _PLANNED not in vars(module) and _is_active(module):
            raise RuntimeError(
                f"The dropout '{self._name}' is not in the tensor-parallel plan, so its masks would depend on the "
                "layout, and replicated parameters could drift apart. Give it ParallelDropout(input_layouts=...): "
                "Replicate() after a row-wise layer, Shard(-1) after a column-wise one."
            )
        return call(*args, **kwargs)


def guard_dropouts(root: Module, mesh: DeviceMesh) -> None:
    """They raise when they first drop something, because a later plan may still cover them."""
    for name, module in named_modules(modules, root) if mesh.size() > 1 else ():
        if is_dropout(module) and not any(isinstance(around, _Guard) for around in wrappers_of(module)):
            wrap_forward(module, _Guard(name))
