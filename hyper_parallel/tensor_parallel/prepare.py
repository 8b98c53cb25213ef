"""The styles that split no weight: they change the layouts of a module's arguments and results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from hyper_parallel.core.params import shadowed
from hyper_parallel.core.style import Change, ParallelStyle, Site
from hyper_parallel.core.wrap import Method
from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.placements import Placement, Shard, checked_placement
from hyper_parallel.nn.low_rank import DROPOUT_KEYS
from hyper_parallel.platform import Module, memory, modules
from hyper_parallel.platform.common.collectives import with_summed_gradients
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.tensor_parallel import edges
from hyper_parallel.tensor_parallel.dropout import ParallelDropout, is_dropout

Layouts = Placement | Sequence[Placement | None] | None
Pair = tuple[Placement, Placement]


class PrepareModuleInput(ParallelStyle):
    """Redistribute arguments before the module runs. None, or no entry at the end, leaves an argument alone."""

    def __init__(
        self,
        *,
        input_layouts: Layouts = None,
        desired_input_layouts: Layouts = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_output: bool = True,
    ) -> None:
        self.positional = _pairs(_numbered(input_layouts), _numbered(desired_input_layouts), "input_layouts")
        self.named = _pairs(input_kwarg_layouts or {}, desired_input_kwarg_layouts or {}, "input_kwarg_layouts")
        self.use_local_output = use_local_output

    def plan(self, site: Site) -> Change:
        mesh, name = site.mesh, site.label

        def around(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
            values = list(args)
            for held, pairs, present in ((values, self.positional, range(len(args))), (kwargs, self.named, kwargs)):
                for key, pair in pairs.items():
                    if key not in present:
                        raise TypeError(
                            f"The plan redistributes argument {key!r} of {name}, which was called with {len(args)} "
                            f"positional arguments and {list(kwargs)}. Use input_layouts for positional arguments "
                            "and input_kwarg_layouts for keywords."
                        )
                    held[key] = _convert(held[key], pair, mesh, self.use_local_output, f"argument {key} of {name}")
            return call(*values, **kwargs)

        return Change(around=around)


class PrepareModuleOutput(ParallelStyle):
    """Redistribute the module's result, or the items of a tuple. None, or no entry at the end, leaves one alone."""

    def __init__(
        self, *, output_layouts: Layouts, desired_output_layouts: Layouts, use_local_output: bool = True
    ) -> None:
        self.pairs = _pairs(_numbered(output_layouts), _numbered(desired_output_layouts), "output_layouts")
        self.use_local_output = use_local_output

    def plan(self, site: Site) -> Change:
        mesh, name = site.mesh, site.label

        def around(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
            output = call(*args, **kwargs)
            values = list(output) if isinstance(output, tuple | list) else [output]
            for index, pair in self.pairs.items():
                if index >= len(values):
                    raise TypeError(f"The plan redistributes result {index} of {name}, which returned {len(values)}.")
                values[index] = _convert(values[index], pair, mesh, self.use_local_output, f"result {index} of {name}")
            if not isinstance(output, tuple | list):
                return values[0]
            return getattr(output, "_make", type(output))(values)

        return Change(around=around)


class PrepareModuleInputOutput(ParallelStyle):
    """`PrepareModuleInput` and `PrepareModuleOutput` in one."""

    def __init__(
        self,
        *,
        input_layouts: Layouts = None,
        desired_input_layouts: Layouts = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_input: bool = True,
        output_layouts: Layouts,
        desired_output_layouts: Layouts,
        use_local_output: bool = True,
    ) -> None:
        self.prepare_module_input = PrepareModuleInput(
            input_layouts=input_layouts,
            desired_input_layouts=desired_input_layouts,
            input_kwarg_layouts=input_kwarg_layouts,
            desired_input_kwarg_layouts=desired_input_kwarg_layouts,
            use_local_output=use_local_input,
        )
        self.prepare_module_output = PrepareModuleOutput(
            output_layouts=output_layouts,
            desired_output_layouts=desired_output_layouts,
            use_local_output=use_local_output,
        )

    def plan(self, site: Site) -> Change:
        inner, outer = self.prepare_module_input.plan(site).around, self.prepare_module_output.plan(site).around
        assert inner and outer

        def around(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
            return outer(module, partial(inner, module, call), *args, **kwargs)

        return Change(around=around)


def _numbered(layouts: Layouts) -> dict[int, Placement]:
    listed = layouts if isinstance(layouts, Sequence) else [layouts]
    return {index: layout for index, layout in enumerate(listed) if layout is not None}


def _pairs(held: Mapping[Any, Placement], desired: Mapping[Any, Placement], name: str) -> dict[Any, Pair]:
    if held.keys() != desired.keys():
        raise ValueError(f"{name} covers {list(held)}, but desired_{name} covers {list(desired)}. Give both for each.")
    return {
        key: (edges.one_placement(held[key], edges.REPLICATE, name), edges.one_placement(desired[key], held[key], name))
        for key in held
    }


def _convert(value: object, pair: Pair, mesh: DeviceMesh, use_local: bool, label: str) -> object:
    if value is None:
        return None
    result = edges.moved(edges.placed(value, pair[0], mesh, label), pair[1], mesh.get_group(), label)
    return edges.handed_over(result, mesh, use_local, label)


class SequenceParallel(ParallelStyle):
    """Each rank runs the module on its run of `sequence_dim`. Parameters are replicated and their gradients summed.

    A plain input is taken to be that run already; a DTensor is redistributed to it.
    """

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = True) -> None:
        self.layout, self.use_local_output = Shard(sequence_dim), use_local_output

    def plan(self, site: Site) -> Change:
        if is_dropout(site.module):
            return ParallelDropout(input_layouts=self.layout).plan(site)
        mesh, group, name = site.mesh, site.mesh.get_group(), site.label
        label = f"the input of {name}"
        for _, inner in named_modules(modules, site.module):
            if any(kind in cls.__name__ for cls in type(inner).__mro__ for kind in ("BatchNorm", "GroupNorm")):
                raise TypeError(f"SequenceParallel cannot split {name}: a {type(inner).__name__} mixes its tokens.")

        def around(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
            if args and isinstance(args[0], DTensor):
                part = edges.moved(edges.placed(args[0], self.layout, mesh, label), self.layout, group, label)
                args = (part.local, *args[1:])
            owners = [owner for _, owner in named_modules(modules, module)]
            slots = [(owner, key) for owner in owners for key in modules.parameter_table(owner)]
            weights = with_summed_gradients([getattr(owner, key) for owner, key in slots], group, name)
            for owner in owners:
                if (keys := vars(owner).get(DROPOUT_KEYS)) is not None:  # an adapter's, for the whole sequence
                    slots.append((owner, DROPOUT_KEYS))
                    weights.append(edges.moved(edges.Placed(keys, edges.REPLICATE), self.layout, group, label).local)
            with shadowed(slots, weights):
                output = call(*args, **kwargs)
            if not memory.is_tensor(output):
                return output
            if self.use_local_output and group.size > 1 and not any(output is arg for arg in args):
                edges.mark_sequence_shard(output, self.layout.dim)
            result = edges.Placed(output, checked_placement(self.layout, output.ndim))
            return edges.handed_over(result, mesh, self.use_local_output, f"the output of {name}")

        return Change(around=around)
