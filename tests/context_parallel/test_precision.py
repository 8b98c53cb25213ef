"""Each mode against float64 on each device's kernels, and in 16 bits against the error of one process."""

from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.context_parallel.style import MODES
from hyper_parallel.nn import AttentionCore, AttentionMask, attention_plan
from hyper_parallel.transport.arrays import DTYPES
from tests.contract.support import leaf, noise
from tests.contract.test_attention import exact
from tests.tensor_parallel.test_styles import line

LENGTH = 50
PLACES = np.arange(2 * LENGTH).reshape(2, LENGTH)
CASES = [
    {},
    {"window": 30},
    {"causal": False, "window": 20},
    {"document_ids": PLACES // 13, "padding": PLACES % 47 < 9},
    {"window": 5},
    {"causal": False},
]


def errors(device, dtype, rules, mode=None, balanced=False):
    """Of the output and the three gradients, each relative to its size. Without a mode, those of one dense call."""
    platform, distance = hp.get_platform(), PLACES[0] - PLACES[0][:, None]
    memory, mesh = platform.memory, line(device)
    *inputs, grad = (noise(i, shape=(2, n, LENGTH, 8)).astype(DTYPES[dtype]) for i, n in enumerate((6, 2, 2, 6)))
    seen = (abs(distance) < rules.get("window", LENGTH)) & ((distance <= 0) | (not rules.get("causal", True)))
    if (ids := rules.get("document_ids")) is not None:
        seen = seen & (ids[:, None, :, None] == ids[:, None, None]) & ~rules["padding"][:, None, None]
    output, _, *grads = exact(*inputs, grad, seen, 8**-0.5)

    def own(array, dim=2):
        tensor = memory.from_numpy(array, device)
        return hp.shard_sequence(tensor, mesh, dim, balanced=balanced) if mode else tensor

    core, mask = platform.ops.attention, memory.from_numpy(seen, device)
    if mode:
        core = hp.parallelize_module(AttentionCore(), mesh, hp.ContextParallel(mode, balanced_inputs=balanced))
        mask = AttentionMask(**{k: own(v, 1) if isinstance(v, np.ndarray) else v for k, v in rules.items()})
    leaves, results = [leaf(platform, memory.to_numpy(own(array)), device) for array in inputs], []

    def loss():
        results.append(core(*leaves, mask))
        return platform.ops.sum(results[0] * own(grad))

    results += platform.autograd.value_and_grad(loss, leaves)[1]
    assert set(map(memory.dtype_name, results)) == {dtype}
    wholes = [hp.gather_sequence(memory.alias(x), mesh, 2, balanced=balanced) if mode else x for x in results]
    pairs = zip([memory.to_numpy(x).astype(np.float64) for x in wholes], [output, *grads])
    return np.array([np.linalg.norm(actual - expected) / np.linalg.norm(expected) for actual, expected in pairs])


def assert_accurate(device, dtype, mode, cases=CASES, factor=1.4):
    with mock.patch.object(attention_plan, "FUSED_DEVICE_TILE", 20):
        for number, rules in enumerate(cases):
            found = errors(device, dtype, rules, mode, balanced=number % 2 == (dtype == "float32"))
            # Each block is rounded once before the merge, however many ranks there are.
            limit = 1e-6 if dtype == "float32" else factor * errors(device, dtype, rules)
            assert (found < limit).all(), (rules, dtype, found, limit)


@pytest.mark.ranks(3, backends=("torch",), links=("simulated", "simulated-cuda"))
@pytest.mark.parametrize("mode", MODES)
def test_on_the_kernels_of_torch_s_devices(device, mode):
    assert_accurate(device, "bfloat16", mode)
    assert_accurate(device, "float32", mode)


@pytest.mark.ranks(2, backends=("mindspore",), links=("simulated",))
@pytest.mark.parametrize("mode", MODES)
def test_on_mindspore_s_kernel_for_ascend(device, mode):
    # The stand-in differentiates one dense call in float32, which no kernel does.
    assert_accurate(device, "float16", mode, CASES[:4], factor=2)


@pytest.mark.ranks(3)
def test_the_ring_in_16_bits(device):
    assert_accurate(device, "float16", "ring", CASES[:1])
