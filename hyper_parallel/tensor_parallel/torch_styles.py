"""Reads torch's own styles in a plan as ours."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hyper_parallel.tensor_parallel.linear import ColwiseParallel, RowwiseParallel
from hyper_parallel.tensor_parallel.prepare import (
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    SequenceParallel,
)

_INPUTS = "input_layouts", "desired_input_layouts", "input_kwarg_layouts", "desired_input_kwarg_layouts"
_OUTPUTS = "output_layouts", "desired_output_layouts", "use_local_output"
_LAYER = "input_layouts", "output_layouts", "use_local_output"


def as_plan(plan: Any) -> Any:
    """With each of torch's styles replaced. Its subclasses compute on its DTensors, so they are left to be refused."""
    theirs = sys.modules.get("torch.distributed.tensor.parallel.style")
    made: dict[int, object] = {}  # a style that several keys share stays one

    def adopted(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: adopted(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(adopted, value))
        if type(value) is getattr(theirs, type(value).__name__, None):
            return made.setdefault(id(value), _ours(value))
        return value

    return adopted(plan) if theirs else plan


def _ours(style: Any) -> object:
    match type(style).__name__:
        case "ColwiseParallel":
            return ColwiseParallel(**_fields(style, _LAYER))
        case "RowwiseParallel":
            return RowwiseParallel(**_fields(style, _LAYER))
        case "SequenceParallel":
            dim = style.sequence_sharding[0].dim
            return SequenceParallel(sequence_dim=dim, use_local_output=style.use_local_output)
        case "PrepareModuleInput":
            return PrepareModuleInput(**_fields(style, (*_INPUTS, "use_local_output")))
        case "PrepareModuleOutput":
            return PrepareModuleOutput(**_fields(style, _OUTPUTS))
        case "PrepareModuleInputOutput":
            first, second = style.prepare_module_input, style.prepare_module_output
            inputs, outputs = _fields(first, _INPUTS), _fields(second, _OUTPUTS)
            return PrepareModuleInputOutput(**inputs, use_local_input=first.use_local_output, **outputs)
    return style


def _fields(style: object, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(style, name) for name in names}
