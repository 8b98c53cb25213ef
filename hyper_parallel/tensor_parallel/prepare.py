"""The styles that change the layouts of a module's arguments and results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.placements import Placement
from hyper_parallel.dtensor.style import Change, ParallelStyle, Site
from hyper_parallel.platform.api import Module
from hyper_parallel.tensor_parallel import edges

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

        def around(module: Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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

        def around(module: Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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


def _convert(value: Any, pair: Pair, mesh: DeviceMesh, use_local: bool, label: str) -> Any:
    if value is None:
        return None
    result = edges.moved(edges.placed(value, pair[0], mesh, label), pair[1], mesh.get_group(), label)
    return edges.handed_over(result, mesh, use_local, label)
