"""Recognises the layers that styles can compute in parts: the framework's own, and ours."""

from __future__ import annotations

from collections.abc import Sequence

from hyper_parallel import nn
from hyper_parallel.dtensor.intercept import computes_as
from hyper_parallel.dtensor.style import Site
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Module
from hyper_parallel.platform.api.layers import LayerFacts
from hyper_parallel.platform.common.walk import named_modules

# With these set, torch's encoders hand their layers' weights to a fused kernel for inference, and skip the layers.
_SHORTCUTS = ("activation_relu_or_gelu", "use_nested_tensor")


def facts_of(module: Module) -> LayerFacts | None:
    if isinstance(module, nn.Linear):
        return LayerFacts("linear", nn.Linear)
    if isinstance(module, nn.Embedding):
        return LayerFacts("embedding", nn.Embedding)
    return get_platform().layers.facts(module)


def splittable(site: Site, style: str) -> LayerFacts:
    """The facts of a linear or embedding layer, after checking that they say all it does."""
    facts, kind = facts_of(site.module), type(site.module).__name__
    if facts is None or facts.kind == "dropout":
        raise TypeError(
            f"{style} splits Linear, Dense and Embedding modules, but {site.label} is a {kind}. Name the layers "
            "inside it, or write a ParallelStyle for it."
        )
    if not computes_as(site.module, facts.origin):
        raise TypeError(
            f"{site.label} is a {kind}, whose forward is not that of {facts.origin.__name__}, so {style} would change "
            "what it computes. Apply the plan before fully_shard and recompute, or write a ParallelStyle for it."
        )
    if site.name.endswith("out_proj") and type(site.parent).__name__ == "MultiheadAttention":
        raise TypeError(
            f"MultiheadAttention reads the weight of {site.label} and never calls it, so {style} cannot work there. "
            "Write attention with a layer for each projection, or leave it out of the plan."
        )
    if facts.obstacle:
        raise ValueError(f"{style} cannot split {site.label}: {facts.obstacle} needs the whole table. Turn it off.")
    return facts


def keep_layers_called(root: Module, styled: Sequence[str]) -> None:
    """Turn off the shortcuts of the modules above those named."""
    above = {".".join(name.split(".")[:depth]) for name in styled for depth in range(name.count(".") + 1)}
    for name, module in named_modules(get_platform().modules, root, repeats=True):
        if name in above:
            vars(module).update({key: False for key in _SHORTCUTS if key in vars(module)})
