"""A rank's memory in a step. Activations are what torch's kernels save for backward."""

from __future__ import annotations

import math
from typing import NamedTuple

from hyper_parallel.tensor_parallel.head_terms import DEVICE_TILE_BYTES, HOST_TILE_BYTES, MOST_KEPT_BYTES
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
    layer, root = share.largest_layer, sum(unit.whole for unit in share.root_units)
    reduced = (root + 2 * layer) * trained // wholes  # one layer's gradients, while the next one's are computed
    is_sharded = share.sharding_ranks > 1
    copies = size * (is_sharded or size != 4) * (not share.shares_pages)  # bytes for a gathered element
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
    peak = shards + 2 * trained_shards + buffers + max(early + activations, late)
    return Memory(shards, late, 2 * trained_shards, activations, buffers, peak)


def _totals(units: list[Unit]) -> tuple[int, int]:
    """The bytes of the shards, and the elements of the wholes."""
    return 4 * sum(unit.shard * unit.copies for unit in units), sum(unit.whole * unit.copies for unit in units)


def _activations(share: Share) -> int:
    sizes, model = share.sizes, share.model
    saved, again = _saved_by_a_layer(share), share.recomputed_share
    kept = again * _kept_by_a_layer(share) + (1 - again) * saved
    held = 1
    if sizes.pp > 1:
        held = in_flight(sizes.pp_schedule, sizes.pp, share.microbatches, sizes.stages_per_rank, share.pp_rank)
    hidden = share.own_tokens * model.hidden_size * share.compute_bytes
    total = math.ceil(held * (share.layers / len(share.stages) * kept + hidden))
    pending = 0  # backwards whose weight gradients are still to come
    if sizes.pp > 1 and "zero_bubble" in sizes.pp_schedule and not share.stages[-1].is_first:
        pending = held if sizes.pp_schedule == "zbv_zero_bubble" else min(share.pp_rank + 1, held)
        total += math.ceil(pending * share.layers / len(share.stages) * _output_gradients(share))
    widest = share.cut(model.intermediate_size) * (model.num_experts_per_tok if share.has_experts else 1)
    working = 3 * share.tokens * widest * share.compute_bytes + (saved if again == 1 else 0)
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


def _saved_by_a_layer(share: Share) -> int:
    if (saved := share.saved_by_a_layer) is not None:
        return saved
    model, sizes, size, width = share.model, share.sizes, share.compute_bytes, share.model.hidden_size
    queries, keys = share.heads * model.head_size, share.kv_heads * model.head_size
    norms = 2 * size * share.own_tokens * width  # each keeps its input
    attention = width + 2 * queries + 2 * keys + model.qk_norm * (queries + keys)
    mask, builds_masks = 0, share.on_host or size == 4  # an accelerator's flash kernel needs none
    if sizes.cp > 1:
        attention += queries + (2 * keys * (sizes.cp - 1) if sizes.cp_mode == "gather" else 0)
    if sizes.cp > 1 and sizes.cp_mode == "gather":
        mask = share.lengths[0] * sum(share.lengths)
    elif model.sliding_window and (sizes.cp == 1 or sizes.cp_mode == "ulysses"):
        mask = sum(share.lengths) ** 2
    feed_forward = 3 * share.cut(model.intermediate_size)
    if share.has_experts:
        feed_forward = model.num_experts_per_tok * (2 * width + feed_forward)
        if sizes.ep > 1:  # the tokens as they arrive, beside those sorted by expert
            feed_forward += model.num_experts_per_tok * width
        feed_forward += 3 * share.cut(model.shared_expert_intermediate_size)
    return norms + size * (share.tokens * (attention + width + feed_forward) + mask * builds_masks)


def _output_gradients(share: Share) -> int:
    """Of a layer's parts that have weights. The weight-gradient pass starts from these."""
    model, width = share.model, share.model.hidden_size
    inner = 2 * share.cut(model.intermediate_size) + width
    if share.has_experts:
        inner = model.num_experts_per_tok * inner + 2 * share.cut(model.shared_expert_intermediate_size)
    projected = (share.heads + 2 * share.kv_heads) * model.head_size + width + inner
    return (share.tokens * projected + 2 * share.own_tokens * width) * share.compute_bytes


def _kept_by_a_layer(share: Share) -> int:
    """From its forward to its backward."""
    if share.recompute == "off":
        return _saved_by_a_layer(share)
    model, width = share.model, share.model.hidden_size
    is_swapped = share.config.train.gradient_checkpointing.swap_inputs and not share.on_host
    kept = 0 if is_swapped else share.own_tokens * width
    if share.recompute == "selective":  # the outputs of the layers with weights
        inner = 2 * share.cut(model.intermediate_size)
        if share.has_experts:  # experts keep all that they save
            inner = model.num_experts_per_tok * 2 * (width + inner) + 2 * share.cut(
                model.shared_expert_intermediate_size
            )
        projected = (share.heads + 2 * share.kv_heads) * model.head_size + inner + 2 * width * share.cuts_sequence
        kept += share.tokens * projected + 2 * share.own_tokens * width
    return kept * share.compute_bytes
