"""What a parameter is for, told from its whole shape and its layer. Names differ between models and frameworks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform import Module, Shape, Tensor, modules
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.transport.wire import Json


def whole_shape(parameter: Tensor) -> Shape:
    layout = layout_of(parameter)
    return tuple(parameter.shape) if layout is None else layout.shape


def matrices_of(module: Module) -> Iterator[Tensor]:
    """Its own parameters, less the scales and biases, which act on each element alone."""
    own = [(p, whole_shape(p)) for p in modules.parameter_table(module).values() if p is not None]
    is_linear = hasattr(module, "in_features")
    has_epsilon = any(hasattr(module, name) for name in ("eps", "epsilon", "variance_epsilon"))
    if has_epsilon and len(own) <= 2 and len({shape for _, shape in own}) == 1:
        return  # a norm, which may have a scale for each head
    stacks = [shape[0] for _, shape in own if len(shape) == 3 and min(shape) > 1]  # a matrix for each expert
    has_biases = stacks == [shape[0] for _, shape in own if len(shape) == 2]  # and for each of those, a vector
    for parameter, shape in own:
        is_matrix = sum(size > 1 for size in shape) > 1 or (is_linear and len(shape) == 2)
        if is_matrix and not (has_biases and len(shape) == 2):
            yield parameter


def decay_groups(parts: Sequence[Module], parameters: Sequence[Tensor], decay_all: bool) -> list[Json]:
    """AdamW's parameter groups."""
    if decay_all:
        return [{"params": parameters}]
    matrices = {id(p) for part in parts for _, module in named_modules(modules, part) for p in matrices_of(module)}
    return [
        {"params": [p for p in parameters if id(p) in matrices]},
        {"params": [p for p in parameters if id(p) not in matrices], "weight_decay": 0.0},
    ]
