"""Tries a user's attention core on random inputs, so that nothing it does inside is lost without a word."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hyper_parallel.context_parallel.ulysses import Attend
from hyper_parallel.nn import AttentionMask
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor

LONGEST_PROBE = 8192  # tokens; a window that is longer cannot be seen


def matching_mask(
    attend: Attend, like: Sequence[Tensor], length: int, candidates: Sequence[AttentionMask], scale: float, label: str
) -> AttentionMask:
    """The first candidate under which plain attention gives what the core gives."""
    platform = get_platform()
    try:  # one key head keeps a long probe small
        inputs = _random(like, length, like[0].shape[1] // like[1].shape[1], 1)
        output = attend(*inputs)
    except (RuntimeError, ValueError):  # the core has its number of heads built in
        inputs = _random(like, length, like[0].shape[1], like[1].shape[1])
        output = attend(*inputs)
    for mask in candidates:
        dense = mask.dense(length, platform.memory.device_of(output))
        if _is_close(output, platform.ops.attention(*inputs, dense, mask.causal, scale)):
            return mask
    raise ValueError(
        f"{label} does not compute plain attention with window={candidates[0].window} and scale={scale:.4g}, so this "
        "mode would drop its mask, bias or dropout. Pass ContextParallel its window and scale, or use mode 'ulysses', "
        "which runs the module itself."
    )


def check_heads_are_alike(attend: Attend, like: Sequence[Tensor], length: int, has_mask: bool, label: str) -> None:
    """Each rank runs the core on other heads, which is right only if it treats them alike and draws nothing."""
    ops, (batch, heads), key_heads = get_platform().ops, like[0].shape[:2], like[1].shape[1]
    if has_mask:  # it fixes the batch and the length, so only few heads can keep the probe small
        few = min(key_heads, 2)
        query, key, value = _random(like, length, few * heads // key_heads, few, batch)
    else:
        query, key, value = _random(like, min(length, 64), heads, key_heads)

    def rolled(tensor: Tensor, shift: int) -> Tensor:
        return ops.cat(ops.split(tensor, [shift, tensor.shape[1] - shift], 1)[::-1], 1) if key.shape[1] > 1 else tensor

    shift = query.shape[1] // key.shape[1]
    expected = rolled(attend(query, key, value), shift)
    if not _is_close(attend(rolled(query, shift), rolled(key, 1), rolled(value, 1)), expected):
        raise ValueError(
            f"{label} draws random numbers or treats each head in its own way, so splitting its heads among ranks "
            "would change the result. Turn attention dropout and per-head biases off."
        )


def _random(
    like: Sequence[Tensor], length: int, heads: int, key_heads: int, batch: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    memory, ops, random = get_platform().memory, get_platform().ops, np.random.default_rng(0)

    def draw(model: Tensor, count: int) -> Tensor:
        values = random.standard_normal((batch, count, length, model.shape[3]), np.float32)
        return ops.cast(memory.from_numpy(values, memory.device_of(model)), memory.dtype_name(model))

    return draw(like[0], heads), draw(like[1], key_heads), draw(like[2], key_heads)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    memory = get_platform().memory
    first, second = memory.to_numpy(actual), memory.to_numpy(expected)
    tolerance = 5e-2 if first.itemsize < 4 else 2e-3  # room for kernels that round their products
    return first.shape == second.shape and np.allclose(np.float32(first), np.float32(second), tolerance, tolerance)
