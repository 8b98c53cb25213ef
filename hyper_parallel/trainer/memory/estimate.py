"""A rank's memory in a step. Activations are what torch's kernels save for backward."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from hyper_parallel.models.sizes import FeedForwardSizes, PerToken
from hyper_parallel.tensor_parallel.head_terms import DEVICE_TILE_BYTES, HOST_TILE_BYTES, MOST_KEPT_BYTES
from hyper_parallel.trainer.memory.optimizer import optimizer_bytes
from hyper_parallel.trainer.memory.share import Share, Unit, in_flight


class Memory(NamedTuple):
    """In bytes. The parts are not all at their largest together, so `peak` may be less than their sum."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int  # gathered weights, and whole gradients on their way to the shards
    peak: int


def memory_of(share: Share) -> Memory:
    sizes, size = share.sizes, share.compute_bytes
    shards, wholes = _totals(share.units)
    trained_shards, trained = _totals([unit for unit in share.units if unit.is_trained])
    shards = trained_shards + (shards - trained_shards) * share.frozen_bytes // 4
    layer, root = share.largest_layer, sum(unit.whole for unit in share.root_units)
    reduced = (root + 2 * layer) * trained // wholes  # one layer's gradients, while the next one's are computed
    is_sharded = share.sharding_ranks > 1
    copies = (
        size * (is_sharded or size != share.frozen_bytes) * (not share.shares_pages)
    )  # bytes for a gathered element
    activations, accumulates = _activations(share), share.microbatches > 1
    # The gradients that exist while all activations do, and those at the end of backward.
    if sizes.pp > 1:
        early, late = 4 * trained, 4 * trained + trained_shards * is_sharded
        buffers = copies * wholes + size * layer * trained // wholes
    else:
        if accumulates and not sizes.reduce_every_micro_batch:
            early, late = 4 * trained, max(4 * trained, trained_shards)
        else:
            early, late = trained_shards * accumulates, trained_shards * (1 + accumulates)
        gathered = min(2, share.layers) if sizes.reshard_after_forward else share.layers  # one is prefetched
        reducing = reduced * max(size, share.reduce_bytes) * (is_sharded or size != 4)
        buffers = copies * (root + gathered * layer) + reducing
    if share.transport == "shm" and is_sharded:
        # A process is also charged for the shared pages that it reads: the others' shards, and what they stage for it.
        buffers += (4 * wholes - shards) * share.shares_pages + reduced * share.reduce_bytes
    state, stepping = optimizer_bytes(share)
    peak = shards + state + max(buffers + max(early + activations, late), trained_shards + stepping)
    return Memory(shards, late, state, activations, buffers, peak)


def _totals(units: list[Unit]) -> tuple[int, int]:
    """The bytes of the shards, and the elements of the wholes."""
    return 4 * sum(unit.shard * unit.copies for unit in units), sum(unit.whole * unit.copies for unit in units)


def _activations(share: Share) -> int:
    sizes, model = share.sizes, share.model
    kept = _in_a_stage(share, lambda kind, again: (_kept_for_replay if again else _saved_by_a_layer)(share, kind))
    held = 1
    if sizes.pp > 1:
        held = in_flight(sizes.pp_schedule, sizes.pp, share.microbatches, sizes.stages_per_rank, share.pp_rank)
    hidden = share.own_tokens * model.hidden_size * share.compute_bytes
    total = math.ceil(held * (kept + hidden))
    pending = 0  # backwards whose weight gradients are still to come
    if sizes.pp > 1 and "zero_bubble" in sizes.pp_schedule and not share.stages[-1].is_first:
        pending = held if sizes.pp_schedule == "zbv_zero_bubble" else min(share.pp_rank + 1, held)
        total += math.ceil(pending * _in_a_stage(share, lambda kind, _: _output_gradients(share, kind)))
    widest = max(kind.top_k * kind.expert_size or kind.dense for kind in share.kinds)
    replayed = max(_saved_by_a_layer(share, kind) for kind in share.kinds) if share.recomputed_share == 1 else 0
    working = 3 * share.tokens * widest * share.compute_bytes + replayed
    if share.stages[-1].is_last:
        logits = 4 * share.tokens * share.cut(model.vocab_size)
        # Only the last stage's forwards hold log-probabilities. Backward adds their gradient and that of the logits.
        waiting = (
            share.microbatches
            if sizes.pp > 1 and sizes.pp_schedule in ("gpipe", "looped_bfs")
            else max(1, 2 * pending - 1)
        )
        if share.config.train.fused_loss:
            head = share.embedding.whole * share.compute_bytes
            tile = min(logits, HOST_TILE_BYTES if share.on_host else DEVICE_TILE_BYTES * 4 // share.compute_bytes)
            kept_tiles = min(logits, max(tile, min(head, MOST_KEPT_BYTES)))
            return total + waiting * (2 * hidden + kept_tiles) + max(4 * tile + 2 * hidden, working - kept_tiles)
        return total + waiting * 3 * hidden + max((waiting + 2) * logits, (waiting - 1) * logits + working)
    return total + working


def _in_a_stage(share: Share, amount: Callable[[FeedForwardSizes, bool], float]) -> float:
    """The mean over this rank's stages."""
    return sum(share.over_layers(stage, amount) for stage in share.stages) / len(share.stages)


def _elements(share: Share, each: PerToken) -> int:
    return share.tokens * each.whole + share.own_tokens * each.own


def _saved_by_a_layer(share: Share, kind: FeedForwardSizes) -> int:
    if (saved := share.saved_by_a_layer) is not None:
        return saved
    sizes, size, width, heads = share.sizes, share.compute_bytes, share.model.hidden_size, share.attention
    each, mask, builds_masks = width, 0, share.on_host or size == 4  # an accelerator's flash kernel needs no mask
    if sizes.cp > 1:
        each += heads.heads * heads.value_size
    if sizes.cp > 1 and sizes.cp_mode == "gather":
        each += heads.kv_heads * (heads.key_size + heads.value_size) * (sizes.cp - 1)
        mask = share.lengths[0] * sum(share.lengths)
    elif share.model.sliding_window and (sizes.cp == 1 or sizes.cp_mode == "ulysses"):
        mask = sum(share.lengths) ** 2
    copies = 2 + (sizes.ep > 1)  # of a token at an expert. With ep, as they arrive, beside those sorted by expert
    each += 3 * kind.dense + kind.top_k * (copies * width + 3 * kind.expert_size)
    others = PerToken(each, 2 * width)  # each norm keeps its input
    return size * (_elements(share, heads.saved) + _elements(share, others) + mask * builds_masks)


def _output_gradients(share: Share, kind: FeedForwardSizes) -> int:
    """Of a layer's parts that have weights. The weight-gradient pass starts from these."""
    width = share.model.hidden_size
    inner = 2 * kind.dense + (kind.top_k * (2 * kind.expert_size + width) if kind.experts else width)
    others = PerToken(width + inner, 2 * width)
    return (_elements(share, share.attention.outputs) + _elements(share, others)) * share.compute_bytes


def _kept_for_replay(share: Share, kind: FeedForwardSizes) -> int:
    """By a recomputed layer, from its forward to its backward."""
    width = share.model.hidden_size
    is_swapped = share.config.train.gradient_checkpointing.swap_inputs and not share.on_host
    kept = 0 if is_swapped else share.own_tokens * width
    if share.recompute == "selective":  # the outputs of the layers with weights. Experts keep all that they save
        inner = 2 * kind.dense + kind.top_k * 2 * (width + 2 * kind.expert_size)
        others = PerToken(inner + 2 * width * share.cuts_sequence, 2 * width)
        kept += _elements(share, share.attention.outputs) + _elements(share, others)
    return kept * share.compute_bytes
