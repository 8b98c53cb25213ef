"""The style for modules that treat each token on its own, such as norms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.dtensor.placements import Shard, checked_placement
from hyper_parallel.dtensor.style import Change, ParallelStyle, Site
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Module
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.tensor_parallel import edges
from hyper_parallel.tensor_parallel.dropout import ParallelDropout, is_dropout


class SequenceParallel(ParallelStyle):
    """Each rank runs the module on its run of `sequence_dim`. Parameters are replicated and their gradients summed.

    A plain input is taken to be that run already; a DTensor is redistributed to it.
    """

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = True) -> None:
        self.layout, self.use_local_output = Shard(sequence_dim), use_local_output

    def plan(self, site: Site) -> Change:
        if is_dropout(site.module):
            return ParallelDropout(input_layouts=self.layout).plan(site)
        platform, mesh, group, name = get_platform(), site.mesh, site.mesh.get_group(), site.label
        modules, label = platform.modules, f"the input of {name}"
        for _, inner in named_modules(modules, site.module):
            if any(kind in cls.__name__ for cls in type(inner).__mro__ for kind in ("BatchNorm", "GroupNorm")):
                raise TypeError(f"SequenceParallel cannot split {name}: a {type(inner).__name__} mixes its tokens.")

        def around(module: Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], DTensor):
                part = edges.moved(edges.placed(args[0], self.layout, mesh, label), self.layout, group, label)
                args = (part.local, *args[1:])
            slots = [
                (owner, key) for _, owner in named_modules(modules, module) for key in modules.parameter_table(owner)
            ]
            weights = edges.with_summed_gradients([getattr(owner, key) for owner, key in slots], group, name)
            # A lookup finds these before the parameter table. fully_shard may have put its own there.
            before = [vars(owner).get(key) for owner, key in slots]
            _shadow(slots, weights)
            try:
                output = call(*args, **kwargs)
            finally:
                _shadow(slots, before)
            if not platform.memory.is_tensor(output):
                return output
            if self.use_local_output and group.size > 1 and not any(output is arg for arg in args):
                edges.mark_sequence_shard(output, self.layout.dim)
            result = edges.Placed(output, checked_placement(self.layout, output.ndim))
            return edges.handed_over(result, mesh, self.use_local_output, f"the output of {name}")

        return Change(around=around)


def _shadow(slots: list[tuple[Module, str]], values: list[Any]) -> None:
    for (owner, key), value in zip(slots, values):
        if value is None:
            vars(owner).pop(key, None)
        else:
            vars(owner)[key] = value
