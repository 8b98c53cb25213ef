"""Splits the projections of attention between heads, never inside one."""

from __future__ import annotations

import math
from typing import NamedTuple

from hyper_parallel.dtensor.style import Site, whole_shape
from hyper_parallel.platform import get_platform

_QUERY_NAMES = ("q_proj", "wq", "query", "q", "to_q")
_KEY_VALUE_NAMES = ("k_proj", "wk", "key", "k", "to_k", "v_proj", "wv", "value", "v", "to_v")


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
    for key, sibling in get_platform().modules.children(site.parent):
        if key in _QUERY_NAMES and get_platform().modules.parameter_table(sibling).get("weight") is not None:
            return whole_shape(Site(key, sibling, site.parent, site.mesh), "weight")[0] // width, rows // width
    return rows // width, None
