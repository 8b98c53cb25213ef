"""LoRA on a split linear layer: our own, or PEFT's.

The factors stay whole on every rank, which uses its part of one of them. They are small, and so it does not matter
whether they came before the plan or after it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hyper_parallel import nn
from hyper_parallel.core.wrap import Method, WrapSlot, own_forward, wrap_forward, wrappers_of
from hyper_parallel.nn.low_rank import Term
from hyper_parallel.platform import Group, Module, Tensor, modules, ops
from hyper_parallel.platform.common.collectives import with_summed_gradients
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.tensor_parallel.regions import ends_of

_TERMS = "_hyper_parallel_terms"  # on the layer inside one of PEFT's, while that runs


def with_adapter_rows(
    layer: Module, input: Tensor, output: Tensor, rows: Sequence[range], group: Group, label: str
) -> Tensor:
    """`output` has these `rows` of the layer's outputs."""
    for term in _summed(layer, input, group, label):
        parts = [ops.narrow(term.b, 0, run.start, len(run)) for run in rows]
        output = term._replace(b=parts[0] if len(parts) == 1 else ops.cat(parts, 0)).added_to(output, input)
    return output


def with_adapter_columns(
    layer: Module, input: Tensor, output: Tensor, columns: range, group: Group, label: str
) -> Tensor:
    """`input` has these `columns` of the layer's inputs, and `output` is a term of a sum over the ranks."""
    for term in _summed(layer, input, group, label):
        dropout = term.dropout and partial(_dropped_as_whole, term.dropout, columns, term.a.shape[1])
        own = term._replace(a=ops.narrow(term.a, 1, columns.start, len(columns)), dropout=dropout)
        output = own.added_to(output, input)
    return output


def with_whole_adapter(layer: Module, input: Tensor, output: Tensor) -> Tensor:
    for term in _terms(layer, input):
        output = term.added_to(output, input)
    return output


def _terms(layer: Module, input: Tensor) -> Sequence[Term]:
    if isinstance(layer, nn.Linear) and layer._low_rank:
        return [layer._term(input)]
    terms: Sequence[Term] = vars(layer).get(_TERMS, ())
    return terms


def _summed(layer: Module, input: Tensor, group: Group, label: str) -> Sequence[Term]:
    if not (terms := _terms(layer, input)):
        return ()
    factors: list[Any] = with_summed_gradients(
        [f for term in terms for f in term[:2]], group, f"the adapter of {label}"
    )
    return [term._replace(a=a, b=b) for term, a, b in zip(terms, factors[::2], factors[1::2])]


def _dropped_as_whole(dropout: Callable[[Tensor], Tensor], columns: range, width: int, input: Tensor) -> Tensor:
    last = input.ndim - 1
    whole = dropout(ops.pad(input, last, columns.start, width - columns.stop))
    return ops.narrow(whole, last, columns.start, len(columns))


def inner_layer(module: Module) -> Module:
    """The layer inside an adapter of PEFT's, or this one."""
    is_peft = hasattr(type(module), "adapter_layer_names")
    return modules.child_table(module).get("base_layer") or module if is_peft else module


def odd_part_of(wrapper: Any) -> str | None:
    """What an adapter of PEFT's has beyond plain LoRA on a linear layer."""
    own = [name for name, _ in named_parameters(modules, wrapper) if not name.startswith("base_layer.")]
    odd = [name for name in own if not (name.startswith(("lora_A.", "lora_B.")) and name.endswith(".weight"))]
    return next(
        iter(odd or [type(variant).__name__ for variant in getattr(wrapper, "lora_variant", {}).values()]), None
    )


def follow_inner_layer(wrapper: Module) -> None:
    """Has the style of the layer inside compute the adapter too."""
    if not follows_inner_layer(wrapper):
        wrap_forward(wrapper, _through_inner_layer, WrapSlot.KERNEL)


def follows_inner_layer(wrapper: Module) -> bool:
    return _through_inner_layer in wrappers_of(wrapper, WrapSlot.KERNEL)


def _through_inner_layer(wrapper: Any, call: Method, value: Tensor, /, *args: object, **kwargs: object) -> object:
    names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if wrapper.disable_adapters or wrapper.merged or any(_has_own_plan(wrapper, name) for name in names):
        return call(value, *args, **kwargs)
    if args or any(each is not None for each in kwargs.values()):
        raise TypeError(f"An adapter on a split layer takes only its input, and not {[*args, *kwargs][0]!r:.40}.")
    state = vars(wrapper.base_layer)
    state[_TERMS] = [
        Term(wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.scaling[name], _dropout(wrapper, name))
        for name in names
    ]
    try:
        return wrapper.base_layer(value)
    finally:
        del state[_TERMS]


def _has_own_plan(wrapper: Any, name: str) -> bool:
    """The user has split a factor by hand."""
    return bool(ends_of(wrapper.lora_A[name]) or ends_of(wrapper.lora_B[name]))


def _dropout(wrapper: Any, name: str) -> Callable[[Tensor], Tensor] | None:
    """Without a plan's guard around it: a rank takes its part of the whole mask."""
    module = wrapper.lora_dropout[name]
    return partial(own_forward(module), module) if getattr(module, "p", 0) and module.training else None
