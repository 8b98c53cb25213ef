"""The bytes that a rank sends in one step, counted as the groups count them: each byte straight to its reader."""

from __future__ import annotations

import math
from collections import Counter

from hyper_parallel.pipeline.p2p import HEADER_WORDS
from hyper_parallel.trainer.config import AXES
from hyper_parallel.trainer.memory.share import Share, Stage


def bytes_sent(share: Share) -> dict[str, int]:
    """Exact, except that `ep` takes all experts to be equally busy, and that a device pads a bucket to 16 bytes."""
    sent = _sharding(share) + _norms(share) + _pipeline(share)
    for axis, count in ("tp", _tensor_parallel), ("cp", _context_parallel), ("ep", _expert_parallel):
        if getattr(share.sizes, axis) > 1:
            sent[axis] += share.microbatches * sum(count(share, stage) for stage in share.stages)
    return {axis: sent[axis] for axis in (*AXES, "ep")}


def replays(share: Share, stage: Stage) -> float:
    """How often backward runs a layer's forward again. A split backward does so in each half."""
    is_split = share.sizes.pp > 1 and "zero_bubble" in share.sizes.pp_schedule and not stage.is_first
    return share.recomputed_share * (1 + is_split)


def _all_reduce(nbytes: int, ranks: int) -> int:
    return 2 * nbytes * (ranks - 1) // ranks


def _shape(share: Share, dims: int, ranks: int) -> int:
    """CPU ranks tell each other their shapes. On an accelerator they do so in the first step only."""
    return 8 * dims * (ranks - 1) * share.on_host


def _sharding(share: Share) -> Counter[str]:
    sizes, sent = share.sizes, Counter[str]()
    forwards = share.microbatches if sizes.pp == 1 else 1  # a pipeline gathers and reduces once a step
    for unit in share.units:
        regathers = sizes.pp == 1 and sizes.reshard_after_forward and unit in share.layer_units
        gathered = 0 if share.shares_pages else forwards * (1 + regathers) * unit.shard * share.compute_bytes
        reduced = (unit.shard + len(unit.shapes)) * share.reduce_bytes  # a flag says whether each weight was used
        reduced *= unit.is_trained
        reductions = forwards if sizes.reduce_every_micro_batch else 1
        sent["dp_shard"] += unit.copies * (gathered + reductions * reduced) * (unit.ranks - 1)
        sent["dp_replicate"] += unit.copies * _all_reduce(reduced, sizes.dp_replicate)
    if (
        sizes.pp == 1 and sizes.reshard_after_forward and not share.on_host and share.layer_units
    ):  # the last unit stays gathered
        last = share.layer_units[-1]
        sent["dp_shard"] -= forwards * last.shard * share.compute_bytes * (last.ranks - 1)
    if share.shares_pages:  # in place of all gathers, one flag
        sent["dp_shard"] += forwards * sum(_all_reduce(4, ranks) for ranks in {unit.ranks for unit in share.units})
    return sent


def _norms(share: Share) -> Counter[str]:
    """Weights that are cut by the same groups share one number, which goes round each of those groups."""
    sizes, precision = share.sizes, share.config.train.mixed_precision
    shard, tp = ("dp_shard", share.sharding_ranks), ("tp", sizes.tp)
    cuts = [(shard,), (tp, shard), *[(tp, ("ep", sizes.ep), ("dp_shard", shard[1] // sizes.ep))] * (sizes.ep > 1)]
    checks_overflow = precision.enabled and "float16" in (precision.param_dtype, precision.reduce_dtype)
    sent = Counter[str]()
    for groups in {tuple(group for group in cut if group[1] > 1) for cut in cuts} | {(("pp", sizes.pp),)}:
        for axis, ranks in groups:
            sent[axis] += (1 + checks_overflow) * 4 * (ranks - 1)
    return sent


def _pipeline(share: Share) -> Counter[str]:
    if share.sizes.pp == 1:
        return Counter()
    router_loss = 4 * (share.has_experts) + 12 * share.joint_sums  # float32 scores and int64 counts
    message = share.own_tokens * share.model.hidden_size * share.compute_bytes + router_loss
    ends = sum(stage.is_first + stage.is_last for stage in share.stages)
    tie = 4 * share.embedding.shard * (ends == 1) * share.model.tie_word_embeddings
    own, count = share.sizes.stages_on(share.pp_rank), share.sizes.pp * share.sizes.stages_per_rank
    elsewhere = sum(0 <= other < count and other not in own for stage in own for other in (stage - 1, stage + 1))
    return Counter(pp=elsewhere * (share.microbatches * message + 8 * HEADER_WORDS) + tie)


def _tensor_parallel(share: Share, stage: Stage) -> int:
    model, ranks, size = share.model, share.sizes.tp, share.compute_bytes
    width, shape = model.hidden_size, _shape(share, 3, ranks)

    def summed(count: int) -> int:
        return _all_reduce(count * size, ranks)

    whole, part = summed(share.tokens * width), share.own_tokens * width * size * (ranks - 1)
    # A block's traffic each way, and that for the gradient of a weight that is applied to a part of the sequence.
    forward, backward, vector = (
        (shape + 2 * part, 2 * part, summed(width)) if share.cuts_sequence else (whole, whole, 0)
    )
    keys = share.kv_held * model.head_size * (width + model.qkv_bias) * size
    once = backward + (2 + model.o_bias) * vector + 2 * model.qk_norm * summed(model.head_size)
    once += 2 * _all_reduce(keys, share.kv_replicas)
    in_weighted_layers, outside = forward, 0  # a selective replay steps over the former
    if share.has_experts:  # every rank routes the whole sequence
        blocks = 1 + bool(model.shared_expert_intermediate_size)
        in_weighted_layers += blocks * whole
        outside = (shape + part) * share.cuts_sequence
        once += blocks * whole + summed(share.tokens * model.num_experts_per_tok) + part * share.cuts_sequence
    else:
        in_weighted_layers += forward
        once += backward + model.mlp_bias * vector
    again = replays(share, stage) * (outside + in_weighted_layers * (share.recompute == "full"))
    embedding = 2 * part if share.cuts_sequence else whole
    widths = 0 if share.config.train.fused_loss else shape or 8 * (ranks - 1)  # of the ranks' logits
    head = (shape + 2 * part + vector if share.cuts_sequence else whole) + widths + 8 * share.tokens * (ranks - 1)
    layers = round(stage.layers * (once + in_weighted_layers + outside + again))
    return layers + stage.is_first * embedding + stage.is_last * head


def _context_parallel(share: Share, stage: Stage) -> int:
    model, ranks, size = share.model, share.sizes.cp, share.compute_bytes
    own, length, head = share.lengths[0], sum(share.lengths), share.rows * model.head_size
    pairs = 2 * share.kv_heads * head  # the keys and values of one position
    if share.sizes.cp_mode == "ring":  # every block but the next rank's, and in backward the others' float32 gradients
        forward = pairs * (length - share.lengths[1]) * size
        backward = forward + pairs * (length - own) * 4
    elif share.sizes.cp_mode == "gather":
        forward = backward = pairs * max(share.lengths) * size * (ranks - 1)
    else:
        outputs = share.heads // ranks * head * size
        inputs = outputs + 2 * math.lcm(share.kv_heads, ranks) // ranks * head * size
        forward = inputs * own * (ranks - 1) + outputs * (length - own)
        backward = outputs * own * (ranks - 1) + inputs * (length - own)
    sent = round(stage.layers * ((1 + replays(share, stage)) * (forward + _shape(share, 4, ranks)) + backward))
    if share.has_experts:  # the routers' loss sums scores each way, and counts tokens
        rows, experts = stage.layers * share.rows, model.num_experts
        sent += 2 * _all_reduce(4 * rows * (experts + 1), ranks) + _all_reduce(8 * rows * experts, ranks)
        sent += stage.is_last * (
            2 * _all_reduce(4 * share.joint_sums, ranks) + _all_reduce(8 * share.joint_sums, ranks)
        )
    return sent


def _expert_parallel(share: Share, stage: Stage) -> int:
    model, ranks = share.model, share.sizes.ep
    rows = share.tokens * model.num_experts_per_tok * model.hidden_size * share.compute_bytes * (ranks - 1) // ranks
    passes = 2 + replays(share, stage) * (share.recompute == "full")
    return round(stage.layers * (2 * passes * rows + 8 * model.num_experts * (ranks - 1)))
