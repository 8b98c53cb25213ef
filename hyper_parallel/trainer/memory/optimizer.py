"""What the optimizer holds on a rank."""

from __future__ import annotations

from hyper_parallel.optim.owners import ROUND_ELEMENTS
from hyper_parallel.trainer.memory.share import Share


def iteration_bytes(share: Share) -> int:
    """Of an element that Muon works on or sends."""
    dtype = share.config.train.optimizer.ns_dtype or ("float32" if share.on_host else "bfloat16")
    return 4 if dtype == "float32" else 2


def optimizer_bytes(share: Share) -> tuple[int, int]:
    """Its state, and what it needs besides during its step."""
    settings, model, sizes = share.config.train.optimizer, share.model, share.sizes
    moments = 2 * sum(unit.shard * unit.copies for unit in share.units if unit.is_trained)
    if settings.name != "muon":
        return 4 * moments, 0
    # Muon keeps one moment, for the matrices of the layers.
    matrices = sum(
        unit._replace(shapes=tuple(shape for shape in unit.shapes if len(shape) > 1)).shard * unit.copies
        for unit in share.layer_units
        if unit.is_trained
    )
    widest = max(
        model.intermediate_size, model.shared_expert_intermediate_size, model.num_attention_heads * model.head_size
    )
    largest = min(model.hidden_size * widest, matrices * share.sharding_ranks * sizes.tp)
    worked_on = max(largest, min(ROUND_ELEMENTS, matrices) // sizes.dp_replicate)
    size = iteration_bytes(share)
    # Beside the iteration's temporaries, a round is on its way in each direction, in a buffer at either end. Each
    # replica also gets the results of the others.
    rounds = 4 * max(share.sharding_ranks * sizes.tp > 1, sizes.dp_replicate - 1)
    return 4 * (moments - matrices), worked_on * (8 + 4 * size) + size * min(rounds * worked_on, 2 * matrices)
