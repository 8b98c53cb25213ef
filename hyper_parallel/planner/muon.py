"""What Muon's step costs a rank, if the matrices divide evenly among their owners."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hyper_parallel.trainer.memory.optimizer import iteration_bytes
from hyper_parallel.trainer.memory.share import Share


class _Weight(NamedTuple):
    elements: int  # on this rank, in all layers
    ranks: int  # that shard it
    matrices: int  # in what those hold together
    short_side: int  # of each, roughly where tensor parallel cuts it


def _weights(share: Share) -> Iterator[_Weight]:
    if share.config.train.optimizer.name != "muon":
        return
    width, sizes = share.model.hidden_size, share.sizes
    stacks = {shape: kind.experts // sizes.ep for kind in share.kinds for shape in kind.expert_weights(width, sizes.ep)}
    for unit in (unit for unit in share.layer_units if unit.is_trained):
        for shape in (shape for shape in unit.shapes if len(shape) > 1):
            elements = unit._replace(shapes=(shape,)).shard * unit.copies
            matrices = shape[0] if len(shape) == 3 else stacks.get(shape, 1)
            yield _Weight(elements, unit.ranks, matrices, min(width, min(shape[-2:]) * sizes.tp))


def muon_bytes(share: Share) -> Counter[str]:
    """A part goes to its owner and back, within one replica. That one then sends the result to the others."""
    tp, replicas, sent = share.sizes.tp, share.sizes.dp_replicate, Counter[str]()
    for weight in _weights(share):
        own = weight.elements * iteration_bytes(share) / replicas
        sent["dp_shard"] += round(2 * own * max(0, 1 - weight.matrices / weight.ranks))  # whole experts stay
        sent["tp"] += round(2 * own * (1 - 1 / tp))
        sent["dp_replicate"] += round(own * (replicas - 1))
    return sent


def muon_operations(share: Share) -> float:
    """Each iteration has two products with the matrix, and at most as large a one of its Gram matrix."""
    products = sum(5 * weight.elements * weight.short_side for weight in _weights(share))
    return products * share.config.train.optimizer.ns_steps / share.sizes.dp_replicate
