"""Recognises the layers that styles can compute in parts, and the heads between which attention is cut."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hyper_parallel import nn
from hyper_parallel.core.style import Site, whole_shape
from hyper_parallel.core.wrap import computes_as
from hyper_parallel.nn.padding import PaddedEmbedding
from hyper_parallel.platform import Module, modules
from hyper_parallel.platform.api.modules import LayerFacts
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.tensor_parallel.adapters import inner_layer

# With these set, torch's encoders hand their layers' weights to a fused kernel for inference, and skip the layers.
_SHORTCUTS = ("activation_relu_or_gelu", "use_nested_tensor")
_QUERY_NAMES = ("q_proj", "wq", "query", "q", "to_q")
_KEY_VALUE_NAMES = ("k_proj", "wk", "key", "k", "to_k", "v_proj", "wv", "value", "v", "to_v")


def facts_of(module: Module) -> LayerFacts | None:
    if isinstance(module, nn.Linear):
        return LayerFacts("linear", nn.Linear)
    if isinstance(module, PaddedEmbedding):
        return LayerFacts("embedding", PaddedEmbedding, frozen_row=module.padding_idx)
    if isinstance(module, nn.Embedding):
        return LayerFacts("embedding", nn.Embedding)
    return modules.facts(module)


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
    for name, module in named_modules(modules, root, repeats=True):
        if name in above:
            vars(module).update({key: False for key in _SHORTCUTS if key in vars(module)})


class HeadShare(NamedTuple):
    """One rank's share of the key and value heads."""

    held: range
    replicas: range  # the ranks that hold the same
    used: tuple[int, ...]  # indices into `held`, one for each run of `serves` of this rank's query heads
    serves: int


def head_share(heads: int, kv_heads: int, size: int, index: int) -> HeadShare:
    """Key heads are cut into as many blocks as divide both them and the ranks, and each block is replicated."""
    blocks, own, group = math.gcd(kv_heads, size), heads // size, heads // kv_heads
    length, copies = kv_heads // blocks, size // blocks
    block, serves = index // copies, math.gcd(own, group)
    used = tuple(query // group - block * length for query in range(index * own, (index + 1) * own, serves))
    return HeadShare(
        range(block * length, (block + 1) * length), range(block * copies, (block + 1) * copies), used, serves
    )


def head_counts(site: Site, rows: int, heads: int | None, kv_heads: int | None) -> tuple[int, int] | None:
    """(query heads, the heads of this projection), as given or as the parent's `head_dim` and usual names show."""
    if heads is None:
        heads, kv_heads = _guess(site, rows)
    if heads is None:
        return None
    own, size = kv_heads or heads, site.mesh.size()
    if heads % size:
        fits = [n for n in range(1, heads + 1) if heads % n == 0]
        raise ValueError(
            f"The {heads} query heads of {site.label} do not divide among {size} ranks. Use a tensor-parallel size in "
            f"{fits}."
        )
    if heads % own or rows % own:
        raise ValueError(f"{site.label} has {rows} outputs, which cannot be {own} heads for {heads} query heads.")
    return heads, own


def _guess(site: Site, rows: int) -> tuple[int | None, int | None]:
    width, name = getattr(site.parent, "head_dim", None), site.name.rpartition(".")[2]
    if not isinstance(width, int) or width < 1 or rows % width or name not in (*_QUERY_NAMES, *_KEY_VALUE_NAMES):
        return None, None
    for key, child in modules.children(site.parent):
        if key in _QUERY_NAMES and modules.parameter_table(sibling := inner_layer(child)).get("weight") is not None:
            return whole_shape(Site(key, sibling, site.parent, site.mesh), "weight")[0] // width, rows // width
    return rows // width, None
