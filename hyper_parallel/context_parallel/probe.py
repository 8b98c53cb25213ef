"""Tries a user's attention core on random inputs, so that nothing it does inside is lost without a word."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hyper_parallel.context_parallel.collective import Attend
from hyper_parallel.nn import AttentionMask
from hyper_parallel.platform import Tensor, memory, ops
from hyper_parallel.transport.arrays import Array

LONGEST_PROBE = 8192  # tokens; a window that is longer cannot be seen


def matching_mask(
    attend: Attend, like: Sequence[Tensor], length: int, candidates: Sequence[AttentionMask], scale: float, label: str
) -> AttentionMask:
    """The first candidate under which plain attention gives what the core gives."""
    try:  # one key head keeps a long probe small
        inputs = _random(like, length, like[0].shape[1] // like[1].shape[1], 1)
        output = attend(*inputs)
    except (RuntimeError, ValueError):  # the core has its number of heads built in
        inputs = _random(like, length, like[0].shape[1], like[1].shape[1])
        output = attend(*inputs)
    for mask in candidates:
        dense = mask.dense(length, memory.device_of(output))
        if _is_close(output, ops.attention(*inputs, dense, mask.causal, scale)):
            steep = _with_large_scores(inputs, scale)
            if not _is_close(attend(*steep), ops.attention(*steep, dense, mask.causal, scale)):
                raise ValueError(
                    f"{label} caps or clamps large attention scores, and this mode would not. Use mode 'ulysses', "
                    "which runs the module itself."
                )
            return mask
    raise ValueError(
        f"{label} does not compute plain attention with window={candidates[0].window} and scale={scale:.4g}, so this "
        "mode would drop its mask, bias or dropout. Pass ContextParallel its window and scale, or use mode 'ulysses', "
        "which runs the module itself."
    )


def check_heads_are_alike(attend: Attend, like: Sequence[Tensor], length: int, has_mask: bool, label: str) -> None:
    """Each rank runs the core on other heads: right only if it treats them alike and apart, without draws."""
    (batch, heads), key_heads = like[0].shape[:2], like[1].shape[1]
    if has_mask:  # it fixes the batch and the length, so only few heads can keep the probe small
        few = min(key_heads, 2)
        query, key, value = _random(like, length, few * heads // key_heads, few, batch)
    else:
        query, key, value = _random(like, min(length, 64), heads, key_heads)

    def rolled(tensor: Tensor, shift: int) -> Tensor:
        return ops.cat(ops.split(tensor, [shift, tensor.shape[1] - shift], 1)[::-1], 1) if key.shape[1] > 1 else tensor

    shift = query.shape[1] // key.shape[1]
    output = attend(query, key, value)
    if not _is_close(attend(rolled(query, shift), rolled(key, 1), rolled(value, 1)), rolled(output, shift)):
        raise ValueError(
            f"{label} draws random numbers or treats each head in its own way, so splitting its heads among ranks "
            "would change the result. Turn attention dropout and per-head biases off."
        )
    if key.shape[1] > 1:
        first, others = ops.split(value, [1, key.shape[1] - 1], 1)
        changed = attend(query, key, ops.cat([first, others + 8.0], 1))
        if not _is_close(ops.narrow(changed, 1, 0, shift), ops.narrow(output, 1, 0, shift)):
            raise ValueError(
                f"{label} mixes its heads, so splitting them among ranks would change the result. Check sequence_dim: "
                "it is 2 for [batch, heads, seq, head_dim] and 1 for [batch, seq, heads, head_dim]."
            )


def _with_large_scores(like: Sequence[Tensor], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Scores of 128 and 256 by turns. Despite any rounding the larger get all the weight, unless both are capped."""
    query, key, value = (np.zeros(tuple(tensor.shape), np.float32) for tensor in like)
    query[..., 0], key[..., 0] = 8 / (scale or 1), 16
    key[:, :, 1::2, 0], value[:, :, 1::2] = 32, 1
    return _as(like[0], query), _as(like[1], key), _as(like[2], value)


def _as(model: Tensor, values: Array) -> Tensor:
    return ops.cast(memory.from_numpy(values, memory.device_of(model)), memory.dtype_name(model))


def _random(
    like: Sequence[Tensor], length: int, heads: int, key_heads: int, batch: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    random = np.random.default_rng(0)

    def draw(model: Tensor, count: int) -> Tensor:
        return _as(model, random.standard_normal((batch, count, length, model.shape[3]), np.float32))

    return draw(like[0], heads), draw(like[1], key_heads), draw(like[2], key_heads)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    first, second = memory.to_numpy(actual), memory.to_numpy(expected)
    tolerance = 5e-2 if first.itemsize < 4 else 2e-3  # room for kernels that round their products
    return first.shape == second.shape and np.allclose(np.float32(first), np.float32(second), tolerance, tolerance)
