"""Recognises the layers that styles can compute in parts: the framework's own, and ours."""

from __future__ import annotations

from hyper_parallel import nn
from hyper_parallel.dtensor.intercept import computes_as
from hyper_parallel.dtensor.style import Site
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Module
from hyper_parallel.platform.api.layers import LayerFacts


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
    if facts.obstacle:
        raise ValueError(f"{style} cannot split {site.label}: {facts.obstacle} needs the whole table. Turn it off.")
    return facts
