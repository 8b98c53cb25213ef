"""What a parameter is for, told from its whole shape and its layer. Names differ between models and frameworks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hyper_parallel.core.params import FEEDS_A_STAGE, STACK
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform import Module, Shape, Tensor, autograd, modules
from hyper_parallel.platform.common.walk import named_modules, named_parameters


class Matrices(NamedTuple):
    """A parameter as so many matrices, which lie one after another along its first dim."""

    number: int
    rows: int
    columns: int
    is_transposed: bool = False  # its rows are a layer's inputs


class TrainedParameters(list[Tensor]):
    """The trainable parameters of a model or of its pipeline parts. They remember it, for an optimizer that asks."""

    def __init__(self, model: Sequence[Module], vocab_size: int | None = None) -> None:
        self.model, self.vocab_size = list(model), vocab_size
        super().__init__({id(p): p for p in _parameters_of(model) if autograd.requires_grad(p)}.values())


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


def plain_matrices(parameter: Tensor) -> Matrices | None:
    """What the parameter alone shows. With three dims it could be experts or a convolution."""
    shape = whole_shape(parameter)
    return _stacked(shape, *vars(parameter).get(STACK, (1, False))) if len(shape) == 2 else None


class WeightKinds:
    """Which parameters of a model are matrices, and which of those lie in its hidden layers. Both go by id."""

    def __init__(self, parts: Sequence[Module], vocab_size: int | None = None) -> None:
        self._parts = list(parts)  # they keep the ids alive
        layers = [module for part in parts for _, module in named_modules(modules, part)]
        self.known = set(map(id, _parameters_of(parts)))
        self.matrices = {id(p): _matrices(module, p) for module in layers for p in _own(module) if _has_rows(p)}
        tables = list(filter(_is_table, layers))
        self._guessed_in: Module | None = None
        heads = self._declared_heads(layers) or self._likely_head(layers, tables, vocab_size)
        inner = (p for module in layers for p in matrices_of(module) if _is_product(module, p))
        self.hidden = set(map(id, inner)) - set(map(id, _parameters_of([*tables, *heads])))

    def check_head(self) -> None:
        if self._guessed_in is not None and not _is_last(self._guessed_in):
            raise RuntimeError(
                f"Muon took the last linear layer of this {type(self._guessed_in).__name__} for the model's head, but "
                "another pipeline stage follows it. Make the PipelineStage before the optimizer."
            )

    def _declared_heads(self, layers: Sequence[Any]) -> list[Module]:
        heads = (module.get_output_embeddings() for module in layers if hasattr(type(module), "get_output_embeddings"))
        return [head for head in heads if head is not None]

    def _likely_head(self, layers: Sequence[Module], tables: Sequence[Module], vocab_size: int | None) -> list[Module]:
        """The linear layer that alone has the shape of a table, or else the last one."""
        last = [part for part in self._parts if _is_last(part)][-1:]
        # transformers tells which of its models have no head.
        bodies = [module for module in layers if getattr(module, "base_model", None) is module]
        inside = {id(module) for body in bodies for _, module in named_modules(modules, body)}
        linear = [
            (module, shape)
            for part in last
            for _, module in named_modules(modules, part)
            if id(module) not in inside and _is_linear(module)
            for shape in [whole_shape(p) for p in _own(module) if _has_rows(p)][:1]
        ]
        if not linear:
            return []
        counts, shapes = Counter(shape for _, shape in linear), set(map(whole_shape, _parameters_of(tables)))
        alike = [
            module for module, shape in linear if counts[shape] == 1 and (shape in shapes or shape[0] == vocab_size)
        ]
        self._guessed_in, ending = last[0], linear[-1]
        is_ending = ending[1] in shapes or ending[1][0] == vocab_size
        return [alike[-1] if alike and not is_ending else ending[0]]


def _is_last(part: Module) -> bool:
    return not vars(part).get(FEEDS_A_STAGE) and getattr(part, "last", True) is not False


def _own(module: Module) -> list[Tensor]:
    return [p for p in modules.parameter_table(module).values() if p is not None]


def _parameters_of(roots: Iterable[Module]) -> Iterator[Tensor]:
    return (parameter for root in roots for _, parameter in named_parameters(modules, root))


def _has_rows(parameter: Tensor) -> bool:
    return len(whole_shape(parameter)) > 1


def _is_table(module: Module) -> bool:
    """With its adapter, if PEFT has put one around it."""
    base = dict(modules.children(module)).get("base_layer", module)
    return hasattr(base, "num_embeddings") or hasattr(base, "embedding_table")


def _is_linear(module: Module) -> bool:
    facts = modules.facts(module)
    return (facts is not None and facts.kind == "linear") or hasattr(module, "in_features") or _is_transposed(module)


def _is_transposed(module: Module) -> bool:
    """transformers' Conv1D, which counts its outputs in `nf`."""
    return "nf" in vars(module)


def _experts_in(module: Module) -> int:
    counts = (value for key, value in vars(module).items() if key.endswith("num_experts") and type(value) is int)
    return next(counts, 0)


def _is_product(module: Module, parameter: Tensor) -> bool:
    """Whether a layer multiplies by it. What a module holds beside its layers, such as positions, it adds or scales."""
    shape = whole_shape(parameter)
    if hasattr(module, "kernel_size") or len(shape) > 3 or min(shape[-2:]) < 2:
        return False
    if len(shape) == 3 and shape[0] == _experts_in(module):
        return True
    is_attention = hasattr(module, "kdim") and hasattr(module, "vdim")  # the frameworks' own holds its projections
    is_layer = next(_parameters_of(child for _, child in modules.children(module)), None) is None
    return min(shape) > 1 and (is_layer or is_attention or _is_linear(module))


def _matrices(module: Module, parameter: Tensor) -> Matrices:
    shape = whole_shape(parameter)
    if hasattr(module, "kernel_size") or len(shape) > 3:
        return Matrices(1, shape[0], math.prod(shape[1:]))
    if len(shape) == 3:
        return Matrices(shape[0], shape[1], shape[2], getattr(module, "is_transposed", False) is True)
    for name, stack in vars(module).get(STACK, {}).items():
        if modules.parameter_table(module).get(name) is parameter:
            return _stacked(shape, *stack)
    experts = _experts_in(module)  # a router knows their number too, and has a row or a column for each
    is_stack = experts and experts not in shape and shape[0] % experts == 0 and not _is_linear(module)
    return _stacked(shape, experts if is_stack else 1, _is_transposed(module))


def _stacked(shape: Shape, number: int, is_transposed: bool) -> Matrices:
    return Matrices(number, shape[0] // number, shape[1], is_transposed)
