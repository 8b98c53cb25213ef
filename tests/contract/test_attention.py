"""Blocks of attention against numpy: each alone, and the gradients of several that were merged."""

import numpy as np
import pytest

from hyper_parallel.platform.api.ops_attention import CAUSAL, OPEN, UNSEEN, Band

from .support import assert_equal, covers, noise, on_one_rank, require, verifies

CONTRACT, SCALE = "ops.as-defined", 0.4
TOLERANCES = {"float32": 2e-5, "float16": 1e-2}
# Queries, keys, key heads, the values' head size, the band, and the mask's shape.
CASES = [
    (5, 7, 2, 6, OPEN, None),
    (5, 5, 2, 6, CAUSAL, None),
    (3, 7, 4, 3, CAUSAL, None),
    (7, 3, 1, 9, CAUSAL, None),
    (4, 7, 2, 6, Band(high=3), None),
    (6, 8, 2, 6, Band(-1, 2), None),
    (5, 5, 2, 6, Band(low=0), None),
    (7, 3, 2, 6, Band(-5, 1), None),
    (6, 6, 2, 6, Band(2, 3), None),  # the last queries see nothing
    (6, 6, 2, 6, Band(high=-2), None),  # the first
    (1, 1, 2, 6, OPEN, None),
    (5, 7, 2, 6, OPEN, (2, 1, 1, 7)),
    (5, 5, 2, 3, CAUSAL, (2, 4, 5, 5)),
    (5, 7, 2, 6, Band(0, 1), (5, 7)),
]


def exact(query, key, value, grad, seen, scale=SCALE):
    """The output, the log-sum-exp and the three gradients."""
    query, key, value, grad = (np.float64(array) for array in (query, key, value, grad))
    batch, heads = key.shape[:2]
    key, value = (np.repeat(array, query.shape[1] // heads, 1) for array in (key, value))
    weights = np.exp(query @ key.swapaxes(2, 3) * scale) * seen
    total = weights.sum(3, keepdims=True)
    weights /= np.maximum(total, 1e-300)
    output, logsumexp = weights @ value, np.where(total > 0, np.log(np.maximum(total, 1e-300)), UNSEEN)
    scores = weights * (grad @ value.swapaxes(2, 3) - (grad * output).sum(3, keepdims=True)) * scale
    shared = [scores.swapaxes(2, 3) @ query, weights.swapaxes(2, 3) @ grad]
    return output, logsumexp, scores @ key, *[x.reshape(batch, heads, -1, *x.shape[2:]).sum(2) for x in shared]


def inside(band, queries, keys):
    distance = np.arange(keys) - np.arange(queries)[:, None]
    return (distance >= (-queries if band.low is None else band.low)) & (
        distance <= (keys if band.high is None else band.high)
    )


def check_block(platform, device, dtype, queries, keys, heads, width, band, mask_shape):
    ops, memory, tolerance = platform.ops, platform.memory, TOLERANCES[dtype]
    # Two more keys form a second block, which every other query sees.
    shapes = [(2, 4, queries, 6), (2, heads, keys + 2, 6), (2, heads, keys + 2, width), (2, 4, queries, width)]
    query, key, value, grad = (noise(seed, shape=shape).astype(dtype) for seed, shape in enumerate(shapes))
    mask = None if mask_shape is None else noise(4, shape=mask_shape) > 0
    seen = np.broadcast_to(inside(band, queries, keys) & (True if mask is None else mask), (2, 4, queries, keys))
    others = np.broadcast_to(np.arange(queries)[:, None] % 2 == 0, (2, 4, queries, 2))

    def tensor(array):
        return None if array is None else memory.from_numpy(array, device)

    block = [tensor(query), *[ops.narrow(tensor(array), 2, 0, keys) for array in (key, value)]]
    rules = SCALE, tensor(mask), band
    results = ops.attention_block(*block, *rules)
    require(len(results or ()) == 2, CONTRACT, "there is no output and log-sum-exp")
    for result, expected in zip(results, exact(query, key[:, :, :keys], value[:, :, :keys], grad, seen)):
        assert_equal(platform, result, expected, CONTRACT, tolerance)
    assert memory.dtype_name(results[1]) == "float32"

    output, logsumexp, whole, key_grad, value_grad = exact(query, key, value, grad, np.concatenate([seen, others], 3))
    merged = tensor(output.astype(dtype)), tensor(np.float32(logsumexp))
    grads = ops.attention_block_backward(tensor(grad), *block, *merged, *rules)
    require(len(grads or ()) == 3, CONTRACT, "there are no three gradients")
    rest = [tensor(query), tensor(key[:, :, keys:]), tensor(value[:, :, keys:])]
    query_grad = grads[0] + ops.attention_block_backward(tensor(grad), *rest, *merged, SCALE, tensor(others))[0]
    for result, expected in zip([query_grad, *grads[1:]], [whole, key_grad[:, :, :keys], value_grad[:, :, :keys]]):
        assert_equal(platform, result, expected, CONTRACT, tolerance)


def check_blocks(platform, device, dtype):
    for case in CASES:
        try:
            check_block(platform, device, dtype, *case)
        except Exception as error:
            error.args = (f"{error}\n(case {case})",)
            raise


@covers("ops.attention_block", "ops.attention_block_backward")
@verifies(CONTRACT)
@on_one_rank
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_blocks_match_numpy(platform, device, dtype):
    check_blocks(platform, device, dtype)


@covers("ops.attention_kernel")
@on_one_rank
def test_the_kernel_is_of_a_known_kind_whatever_the_length(platform, device):
    tensors = [platform.memory.zeros((1, 2, length, 16), "float16", device) for length in (1, 64)]
    kinds = {platform.ops.attention_kernel(tensor, tensor) for tensor in tensors}
    assert kinds in ({"banded"}, {"causal"}, {"composed"})
