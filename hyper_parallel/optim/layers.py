"""What kind of layer a module is, told from what it holds. Names differ between models and frameworks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform import Module, Shape, Tensor, modules
from hyper_parallel.platform.common.walk import named_parameters


def whole_shape(parameter: Tensor) -> Shape:
    layout = layout_of(parameter)
    return tuple(parameter.shape) if layout is None else layout.shape


def own_parameters(module: Module) -> list[Tensor]:
    return [p for p in modules.parameter_table(module).values() if p is not None]


def parameters_of(roots: Iterable[Module]) -> Iterator[Tensor]:
    return (parameter for root in roots for _, parameter in named_parameters(modules, root))


def has_rows(parameter: Tensor) -> bool:
    return len(whole_shape(parameter)) > 1


def weighty_children(module: Module) -> list[Module]:
    """Those that hold more than vectors."""
    return [child for _, child in modules.children(module) if any(map(has_rows, parameters_of([child])))]


def is_table(module: Module) -> bool:
    """With its adapter, if PEFT has put one around it."""
    base = dict(modules.children(module)).get("base_layer", module)
    return hasattr(base, "num_embeddings") or hasattr(base, "embedding_table")


def is_linear(module: Module) -> bool:
    facts = modules.facts(module)
    return (facts is not None and facts.kind == "linear") or hasattr(module, "in_features") or is_transposed(module)


def is_transposed(module: Module) -> bool:
    """transformers' Conv1D, which counts its outputs in `nf`."""
    return "nf" in vars(module)


def widths_of(layer: Module) -> tuple[int, int]:
    """The outputs and the inputs, by its first matrix. An adapter's factors come after that."""
    shape = whole_shape(next(filter(has_rows, parameters_of([layer]))))
    base = dict(modules.children(layer)).get("base_layer", layer)
    return (shape[-1], shape[-2]) if is_transposed(base) else (shape[-2], shape[-1])
