"""The bytes that a rank sends in one step, counted as the groups count them: each byte straight to its reader."""

from __future__ import annotations

import math
from collections import Counter

from hyper_parallel.models.sizes import FeedForwardSizes
from hyper_parallel.pipeline.p2p import HEADER_WORDS
from hyper_parallel.planner.muon import muon_bytes
from hyper_parallel.trainer.config import AXES
from hyper_parallel.trainer.memory.share import Share, Stage


def bytes_sent(share: Share) -> dict[str, int]:
    """Exact, except that experts and Muon's owners count as equally busy, and that a device pads a bucket."""
    sent = _sharding(share) + _norms(share) + _pipeline(share) + muon_bytes(share)
    for axis, count in ("tp", _tensor_parallel), ("cp", _context_parallel), ("ep", _expert_parallel):
        if getattr(share.sizes, axis) > 1:
            sent[axis] += share.microbatches * sum(count(share, stage) for stage in share.stages)
    return {axis: sent[axis] for axis in (*AXES, "ep")}


def replays(share: Share, stage: Stage) -> int:
    """How often backward runs a recomputed layer's forward again. A split backward does so in each half."""
    is_split = share.sizes.pp > 1 and "zero_bubble" in share.sizes.pp_schedule and not stage.is_first
    return 1 + is_split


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
    spread = tp, ("ep", sizes.ep), ("dp_shard", shard[1] // sizes.ep)
    cuts = [(shard,), (tp, shard), *[spread] * (sizes.ep > 1 and share.mixtures > 0)]
    checks_overflow = precision.enabled and "float16" in (precision.param_dtype, precision.reduce_dtype)
    sent = Counter[str]()
    for groups in {tuple(group for group in cut if group[1] > 1) for cut in cuts} | {(("pp", sizes.pp),)}:
        for axis, ranks in groups:
            sent[axis] += (1 + checks_overflow) * 4 * (ranks - 1)
    return sent


def _pipeline(share: Share) -> Counter[str]:
    if share.sizes.pp == 1:
        return Counter()
    hidden, routed = share.own_tokens * share.model.hidden_size * share.compute_bytes, share.expert_layers
    ends = sum(stage.is_first + stage.is_last for stage in share.stages)
    sent = 4 * share.embedding.shard * (ends == 1) * share.model.tie_word_embeddings
    own, count = share.sizes.stages_on(share.pp_rank), share.sizes.pp * share.sizes.stages_per_rank
    for index, stage in zip(own, share.stages):
        # Forward, the sums are float32 scores and int64 counts. Only the former have a gradient.
        for other, edge, sum_bytes in (index - 1, stage.numbers.start, 4), (index + 1, stage.numbers.stop, 12):
            if 0 <= other < count and other not in own:
                has_loss = bool(routed) and routed[0] < edge
                router = has_loss and 4 + sum_bytes * share.joint_sums * (edge <= routed[-1])
                sent += share.microbatches * (hidden + router) + 8 * HEADER_WORDS
    return Counter(pp=sent)


def _tensor_parallel(share: Share, stage: Stage) -> int:
    ranks, size, attention, is_cut = share.sizes.tp, share.compute_bytes, share.attention, share.cuts_sequence
    width, shape = share.model.hidden_size, _shape(share, 3, ranks)

    def summed(count: int) -> int:
        return _all_reduce(count * size, ranks)

    def part(width: int) -> int:
        return share.own_tokens * width * size * (ranks - 1)

    def entering(width: int) -> tuple[int, int]:
        """A split region's traffic in forward and in backward, for one input."""
        return (shape + part(width), part(width)) if is_cut else (0, summed(share.tokens * width))

    whole, vector = summed(share.tokens * width), summed(width) * is_cut  # for a weight that sees only some tokens
    leaving = (part(width), part(width)) if is_cut else (whole, 0)

    def layer(kind: FeedForwardSizes, is_recomputed: bool) -> int:
        weighted = [*map(entering, attention.inputs), leaving]  # a selective replay steps over these
        others = [*map(entering, attention.shared)]
        once = 2 * vector + sum(map(summed, attention.unsplit)) * is_cut
        once += sum(_all_reduce(count * size, replicas) for count, replicas in attention.summed)
        if kind.experts:  # every rank routes the whole sequence
            weighted += [(whole, whole)] * (1 + bool(kind.dense))
            others += [entering(width)] * is_cut
            once += summed(share.tokens * kind.top_k)
        else:
            weighted += [entering(width), leaving]
            once += kind.has_bias * vector
        again = sum(forward for forward, _ in others + weighted * (share.recompute == "full"))
        return once + sum(map(sum, weighted + others)) + is_recomputed * replays(share, stage) * again

    widths = 0 if share.config.train.fused_loss else shape or 8 * (ranks - 1)  # of the ranks' logits
    head = sum(entering(width)) + vector + widths + 8 * share.tokens * (ranks - 1)
    return round(share.over_layers(stage, layer)) + stage.is_first * sum(leaving) + stage.is_last * head


def _context_parallel(share: Share, stage: Stage) -> int:
    ranks, size, attention = share.sizes.cp, share.compute_bytes, share.attention
    own, length, pair = share.lengths[0], sum(share.lengths), share.rows * (attention.key_size + attention.value_size)
    pairs = attention.kv_heads * pair  # the keys and values of one position
    if share.sizes.cp_mode == "ring":  # every block but the next rank's, and in backward the others' float32 gradients
        forward = pairs * (length - share.lengths[1]) * size
        backward = forward + pairs * (length - own) * 4
    elif share.sizes.cp_mode == "gather":
        forward = backward = pairs * max(share.lengths) * size * (ranks - 1)
    else:
        heads = attention.heads // ranks * share.rows
        outputs = heads * attention.value_size * size
        inputs = (heads * attention.key_size + math.lcm(attention.kv_heads, ranks) // ranks * pair) * size
        forward = inputs * own * (ranks - 1) + outputs * (length - own)
        backward = outputs * own * (ranks - 1) + inputs * (length - own)
    forward += _shape(share, 4, ranks)
    sent = round(share.over_layers(stage, lambda _, again: (1 + again * replays(share, stage)) * forward + backward))
    if mixtures := sum(number in stage.numbers for number in share.expert_layers):
        # The routers' loss sums scores each way, and counts tokens.
        rows, experts = mixtures * share.rows, share.model.num_experts
        sent += 2 * _all_reduce(4 * rows * (experts + 1), ranks) + _all_reduce(8 * rows * experts, ranks)
        if share.expert_layers[-1] in stage.numbers:
            sent += 2 * _all_reduce(4 * share.joint_sums, ranks) + _all_reduce(8 * share.joint_sums, ranks)
    return sent


def _expert_parallel(share: Share, stage: Stage) -> int:
    ranks = share.sizes.ep

    def layer(kind: FeedForwardSizes, is_recomputed: bool) -> int:
        rows = share.tokens * kind.top_k * share.model.hidden_size * share.compute_bytes * (ranks - 1) // ranks
        passes = 2 + replays(share, stage) * (is_recomputed and share.recompute == "full")
        return 2 * passes * rows + 8 * kind.experts * (ranks - 1)

    return round(share.over_layers(stage, layer))
