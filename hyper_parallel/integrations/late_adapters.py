"""PEFT's adapters on a model that tensor or pipeline parallelism has split already."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hyper_parallel.core.params import owner_of
from hyper_parallel.core.wrap import wrappers_of
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.parts import broadcast
from hyper_parallel.platform import modules
from hyper_parallel.tensor_parallel.adapters import follow_inner_layer, inner_layer, odd_part_of


def inject_adapter(call: Callable[..., None], tuner: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
    before = {id(parameter): parameter for parameter in model.parameters()}
    with _whole_shapes(model):
        call(tuner, model, *args, **kwargs)
    for name, wrapper in model.named_modules():
        if (layer := inner_layer(wrapper)) is wrapper or not (meshes := _meshes_of_plans(layer)):
            continue
        if any(getattr(style, "computes_adapters", False) for style in wrappers_of(layer)) and not odd_part_of(wrapper):
            follow_inner_layer(wrapper)
        for parameter in wrapper.parameters():
            if id(parameter) not in before and not parameter.is_meta:  # the ranks may have been seeded apart
                with torch.no_grad():
                    parameter.copy_(broadcast(parameter.detach(), meshes, 0, f"sharing the adapter of '{name}'"))
    for module in model.modules():
        if stage := vars(module).get("_hyper_parallel_stage"):
            stage.drop_foreign_adapters(module)


def _meshes_of_plans(layer: Any) -> list[DeviceMesh]:
    weight = modules.parameter_table(layer).get("weight")
    if weight is None or (layout := layout_of(weight)) is None:
        return []
    splits = layout.splits[: -owner.mesh.ndim] if (owner := owner_of(weight)) else layout.splits
    return [split.mesh for split in splits]


@contextlib.contextmanager
def _whole_shapes(model: Any) -> Iterator[None]:
    """PEFT sizes the adapter of a Conv1D by its weight, and looks for the whole shape under DeepSpeed's name."""
    layouts = [(weight, layout) for weight in model.parameters() if (layout := layout_of(weight))]
    for weight, layout in layouts:
        vars(weight)["ds_shape"] = layout.shape
    try:
        yield
    finally:
        for weight, _ in layouts:
            del vars(weight)["ds_shape"]
