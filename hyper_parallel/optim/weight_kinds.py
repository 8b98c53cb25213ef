"""What a parameter is for, told from its whole shape and its layer. Names differ between models and frameworks."""

from __future__ import annotations

import itertools
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hyper_parallel.core.params import FEEDS_A_STAGE, STACK
from hyper_parallel.errors import listed
from hyper_parallel.optim.heads import Guess, declared_heads, guess_head, is_last
from hyper_parallel.optim.layers import (
    has_rows,
    is_linear,
    is_table,
    is_transposed,
    own_parameters,
    parameters_of,
    weighty_children,
)
from hyper_parallel.optim.layers import whole_shape as whole_shape
from hyper_parallel.platform import Module, Shape, Tensor, autograd, modules
from hyper_parallel.platform.common.walk import named_modules, named_parameters

_EXPERT_COUNT = re.compile(r"(num|(^|_)n)_(routed_|local_)?experts$")
_NAME_IT = (
    "Name it, as in Muon(model, head=model.head), with head=[] where there is none. Or give the model a "
    "get_output_embeddings() that returns it, or None."
)
_UNTOLD = "Muon cannot tell whether layers multiply by {}, or add them like learnt positions."
_CHOOSE = 'To choose, put them in a group with "use_muon": True or False, and pass Muon(groups, model=model).'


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
        super().__init__({id(p): p for p in parameters_of(model) if autograd.requires_grad(p)}.values())


def matrices_of(module: Module) -> Iterator[Tensor]:
    """Its own parameters, less the scales and biases, which act on each element alone."""
    own = [(p, whole_shape(p)) for p in modules.parameter_table(module).values() if p is not None]
    has_inputs = hasattr(module, "in_features")
    has_epsilon = any(hasattr(module, name) for name in ("eps", "epsilon", "variance_epsilon"))
    if has_epsilon and len(own) <= 2 and len({shape for _, shape in own}) == 1:
        return  # a norm, which may have a scale for each head
    stacks = [shape[0] for _, shape in own if len(shape) == 3 and min(shape) > 1]  # a matrix for each expert
    has_biases = stacks == [shape[0] for _, shape in own if len(shape) == 2]  # and for each of those, a vector
    for parameter, shape in own:
        is_matrix = sum(size > 1 for size in shape) > 1 or (has_inputs and len(shape) == 2)
        if is_matrix and not (has_biases and len(shape) == 2):
            yield parameter


def plain_matrices(parameter: Tensor) -> Matrices | None:
    """What the parameter alone shows. With three dims it could be experts or a convolution."""
    shape = whole_shape(parameter)
    return _stacked(shape, *vars(parameter).get(STACK, (1, False))) if len(shape) == 2 else None


class WeightKinds:
    """Which parameters of a model are matrices, and which of those lie in its hidden layers. Both go by id."""

    def __init__(
        self, parts: Sequence[Module], vocab_size: int | None = None, heads: Sequence[Module] | None = None
    ) -> None:
        self._parts = list(parts)  # they keep the ids alive
        layers = [module for part in parts for _, module in named_modules(modules, part)]
        self._names = {id(p): name for part in parts for name, p in named_parameters(modules, part)}
        self.known = set(self._names)
        parents = {id(child): module for module in layers for _, child in modules.children(module)}
        self.matrices = {
            id(p): _matrices(module, p, parents.get(id(module), module))
            for module in layers
            for p in filter(has_rows, own_parameters(module))
        }
        if heads and not self.known.issuperset(map(id, parameters_of(heads))):
            raise ValueError("Muon's head is not in its model. On a pipeline stage without the head, pass head=[].")
        tables = list(filter(is_table, layers))
        self._guessed_in: Module | None = None
        heads = declared_heads(layers) if heads is None else heads
        guess = self._guess(tables, vocab_size) if heads is None else Guess(heads)
        ends = set(map(id, parameters_of([*tables, *guess.heads])))
        inner = [(module, p) for module in layers for p in matrices_of(module) if id(p) not in ends]
        verdicts = [(module, id(p), _is_product(module, p)) for module, p in inner]
        self.hidden = {key for _, key, verdict in verdicts if verdict}
        untold = {key: module for module, key, verdict in verdicts if verdict is None and key not in self.hidden}
        # Beside layers it is more often added, and alone more often multiplied by.
        alone = {key: module for key, module in untold.items() if not weighty_children(module)}
        self.hidden |= set(alone)
        self._untold = set(untold)
        self._cut_off = {key for key, module in alone.items() if FEEDS_A_STAGE in vars(module)}
        self._doubtful = self.hidden & set(map(id, parameters_of(guess.doubtful)))

    def check_choice(self, parameters: Sequence[Tensor]) -> None:
        """For those that the user has left to us."""

        def among(keys: set[int]) -> list[str]:
            return [self._names[id(p)] for p in parameters if id(p) in keys]

        if names := among(self._doubtful):
            raise ValueError(
                f"Muon cannot tell whether the model's head, which goes to AdamW, is among {listed(names)}. {_NAME_IT} "
                "In a pipeline, make the PipelineStage before the optimizer."
            )
        if names := among(self._cut_off):
            raise ValueError(f"In a pipeline stage, {_UNTOLD.format(listed(names))} {_CHOOSE}")
        if among(self._untold):
            shares = ("Muon", among(self._untold & self.hidden)), ("AdamW", among(self._untold - self.hidden))
            outcome = " and ".join(f"{taker} takes {listed(names)}" for taker, names in shares if names)
            warnings.warn(f"{_UNTOLD.format('some matrices')} {outcome}. {_CHOOSE}", stacklevel=2)

    def check_head(self) -> None:
        if self._guessed_in is not None and not is_last(self._guessed_in):
            raise RuntimeError(
                f"Muon took a linear layer of this {type(self._guessed_in).__name__} for the model's head, but "
                "another pipeline stage follows it. Make the PipelineStage before the optimizer."
            )

    def _guess(self, tables: Sequence[Module], vocab_size: int | None) -> Guess:
        if (part := next(filter(is_last, reversed(self._parts)), None)) is None:
            return Guess()
        if FEEDS_A_STAGE in vars(part) and not any(map(has_rows, parameters_of([part]))):
            raise ValueError(f"The last pipeline stage has no matrix, so Muon cannot find the head. {_NAME_IT}")
        stated = getattr(getattr(part, "config", None), "vocab_size", None) or vocab_size
        rows = {whole_shape(p)[0] for table in tables for p in list(parameters_of([table]))[:1]}
        guess = guess_head(part, rows | {stated} if isinstance(stated, int) else rows)
        self._guessed_in = part if guess.heads else None
        return guess


def _experts_in(module: Module) -> int:
    counts = (value for key, value in vars(module).items() if _EXPERT_COUNT.search(key) and type(value) is int)
    return next(counts, 0)


def _routed_widths(module: Module, experts: int) -> set[int]:
    """The inputs of those of its layers that could be the router of so many experts."""
    shapes = (whole_shape(p) for child in (module, *weighty_children(module)) for p in own_parameters(child))
    return {shape[1] for shape in shapes if len(shape) == 2 and shape[0] == experts}


def _is_product(module: Module, parameter: Tensor) -> bool | None:
    """Whether a layer multiplies by it, and does not add it or look rows up. None if nothing shows that."""
    shape, experts = whole_shape(parameter), _experts_in(module)
    if hasattr(module, "kernel_size") or len(shape) > 3 or min(shape[-2:]) < 2:
        return False
    if shape[0] == experts:
        return True
    if min(shape) < 2:
        return False
    is_attention = hasattr(module, "kdim") and hasattr(module, "vdim")  # the frameworks' own holds its projections
    is_named = modules.parameter_table(module).get("weight") is parameter
    if is_attention or is_named or is_linear(module) or STACK in vars(module) or experts in shape:
        return True
    others = [whole_shape(p) for p in matrices_of(module) if p is not parameter and min(whole_shape(p)) > 1]
    if (*shape[:-2], shape[-1], shape[-2]) in others:  # one leads there, and the other back
        return True
    if len(shape) == 3 and _routed_widths(module, shape[0]) & set(shape[1:]):
        return True
    return True if (others or experts or len(shape) == 3) and not weighty_children(module) else None


def _has_inputs_first(module: Module, parent: Module) -> bool:
    """Whether its experts are stored as [experts, inputs, outputs]."""
    if isinstance(stated := getattr(module, "is_transposed", None), bool):
        return stated
    stacks = [shape for shape in map(whole_shape, own_parameters(module)) if len(shape) == 3 and min(shape) > 1]
    for (_, rows, columns), other in itertools.permutations(stacks, 2):  # gate and up in one, and down
        if other[1:] in ((columns / 2, rows), (columns, rows / 2)):
            return other[1:] == (columns / 2, rows)
    if len(stacks) < 2:
        return False
    experts, rows, columns = Counter(stacks).most_common(1)[0][0]  # gate and up, or else the first
    widths = _routed_widths(module, experts) or _routed_widths(parent, experts)
    return rows in widths and columns not in widths


def _matrices(module: Module, parameter: Tensor, parent: Module) -> Matrices:
    shape = whole_shape(parameter)
    if hasattr(module, "kernel_size") or len(shape) > 3:
        return Matrices(1, shape[0], math.prod(shape[1:]))
    if len(shape) == 3:
        return Matrices(shape[0], shape[1], shape[2], _has_inputs_first(module, parent))
    for name, stack in vars(module).get(STACK, {}).items():
        if modules.parameter_table(module).get(name) is parameter:
            return _stacked(shape, *stack)
    experts = _experts_in(module)  # a router knows their number too, and has a row or a column for each
    is_stack = experts and experts not in shape and shape[0] % experts == 0 and not is_linear(module)
    return _stacked(shape, experts if is_stack else 1, is_transposed(module))


def _stacked(shape: Shape, number: int, is_turned: bool) -> Matrices:
    return Matrices(number, shape[0] // number, shape[1], is_turned)
