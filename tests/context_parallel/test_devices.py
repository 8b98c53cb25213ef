"""Attention on the simulated accelerator, through CUDA's and Ascend's kernels."""

from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.context_parallel.style import MODES
from hyper_parallel.nn import AttentionCore, AttentionMask, attention_plan
from tests import simulator
from tests.contract.support import noise
from tests.contract.test_attention import check_blocks, exact
from tests.tensor_parallel.test_styles import line

torch = pytest.importorskip("torch")

FLAVOURS, HOLLOW = ("simulated", "simulated-cuda"), ("hollow", "hollow-cuda")
KERNELS = {
    ("cuda", "bfloat16"): ("_flash_attention_forward", "_flash_attention_backward"),
    ("cuda", "float32"): (
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_efficient_attention_backward",
    ),
    ("npu", "bfloat16"): ("npu_fusion_attention", "npu_fusion_attention_grad"),
    ("npu", "float32"): ("npu_fusion_attention", "npu_fusion_attention_grad"),
}


def on(size, links):
    return pytest.mark.ranks(size, backends=("torch",), links=links)


def attention_kernels(report):
    return {name: count for name, count in report.kernels.items() if "attention" in name or name == "bmm"}


def parallel(mesh, mode, balanced=True):
    return hp.parallelize_module(AttentionCore(), mesh, hp.ContextParallel(mode, balanced_inputs=balanced))


def training_step(core, device, dtype, length, mask=None, width=128):
    """With the heads of Llama 3 8B."""
    kind = {"dtype": getattr(torch, dtype), "device": device}
    inputs = [torch.zeros(1, length, heads, width, **kind, requires_grad=True) for heads in (32, 8, 8)]
    grad = torch.zeros(1, 32, length, width, **kind)
    return lambda: torch.autograd.grad(core(*[x.transpose(1, 2) for x in inputs], mask), inputs, grad)


def errors(core, device, dtype, rules, cut=lambda tensor, dim: tensor, join=lambda tensor: tensor, length=50):
    """Of the output and the three gradients against float64, each relative to its size."""
    *inputs, grad = (torch.from_numpy(noise(i, shape=(2, n, length, 8))).to(dtype) for i, n in enumerate((6, 2, 2, 6)))
    distance = np.arange(length) - np.arange(length)[:, None]
    seen = (abs(distance) < rules.get("window", length)) & ((distance <= 0) | (not rules.get("causal", True)))
    if (ids := rules.get("document_ids")) is not None:
        seen = seen & (ids[:, None, :, None] == ids[:, None, None])
    if (padding := rules.get("padding")) is not None:
        seen = seen & ~padding[:, None, None]
    output, _, *grads = exact(*[x.double().numpy() for x in (*inputs, grad)], seen, 8**-0.5)
    rules = {k: cut(torch.from_numpy(v).to(device), 1) if isinstance(v, np.ndarray) else v for k, v in rules.items()}
    leaves = [cut(x.to(device), 2).requires_grad_() for x in inputs]
    result = core(*leaves, AttentionMask(**rules))
    results = [result.detach(), *torch.autograd.grad(result, leaves, cut(grad.to(device), 2))]
    assert {x.dtype for x in results} == {dtype}
    pairs = zip([join(x).cpu().double().numpy() for x in results], [output, *grads])
    return np.array([np.linalg.norm(actual - expected) / np.linalg.norm(expected) for actual, expected in pairs])


@on(3, FLAVOURS)
@pytest.mark.parametrize("mode", MODES)
def test_every_mask_is_as_accurate_as_in_one_process(platform, device, mode):
    mesh = line(device)
    tokens = {"document_ids": np.arange(100).reshape(2, 50) // 13, "padding": np.arange(100).reshape(2, 50) % 47 < 9}
    cases = [{}, {"causal": False}, {"window": 5}, {"window": 30}, {"causal": False, "window": 20}, tokens]
    with mock.patch.object(attention_plan, "FUSED_DEVICE_TILE", 16):
        for number, rules in enumerate(cases):
            for dtype, balanced in ((torch.float32, number % 2 == 1), (torch.bfloat16, number % 2 == 0)):
                found = errors(
                    *(parallel(mesh, mode, balanced), device, dtype, rules),
                    lambda tensor, dim, b=balanced: hp.shard_sequence(tensor, mesh, dim, balanced=b),
                    lambda tensor, b=balanced: hp.gather_sequence(tensor, mesh, 2, balanced=b),
                )
                # One more rounding than the framework's own call makes: that of each block.
                limit = 1e-6 if dtype is torch.float32 else 1.5 * errors(AttentionCore(), "cpu", dtype, rules)
                assert (found < limit).all(), (rules, dtype, found, limit)
    assert not simulator.report().warnings


@on(1, ("simulated-cuda",))
def test_blocks_do_without_the_kernels_that_are_off_or_do_not_fit(platform, device):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    for allowed, ran in [
        (SDPBackend.EFFICIENT_ATTENTION, {*KERNELS["cuda", "float32"]}),
        (SDPBackend.FLASH_ATTENTION, {*KERNELS["cuda", "bfloat16"], "bmm"}),
    ]:
        simulator.report()
        with sdpa_kernel(allowed):
            check_blocks(platform, device, "float16")
        assert set(attention_kernels(simulator.report())) == ran
    wide = torch.zeros(1, 1, 1, 8, dtype=torch.float64, device=device)
    assert platform.ops.attention_kernel(wide, wide) == "composed"


@on(2, HOLLOW)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_ring_step_is_a_few_kernels_and_never_waits(device, dtype):
    report = simulator.measure(training_step(parallel(line(device), "ring"), device, dtype, 8192))
    # Of the eight pairs of runs that a rank meets, three are hidden.
    assert attention_kernels(report) == dict.fromkeys(KERNELS[device, dtype], 5)
    assert report.kernels.total() <= 125, report.kernels
    assert not (report.syncs or report.faults or report.warnings or report.kernels["h2d"])
    block = 2 * 8 * 8192 * 128  # forward and backward, and its gradient once
    assert sum(report.wire.values()) == block * (2 * getattr(torch, dtype).itemsize + 4)
    assert report.collectives.total() == 3


@on(3, ("hollow-cuda",))
def test_every_message_of_the_ring_travels_during_a_kernel(device):
    step = training_step(parallel(line(device), "ring"), device, "bfloat16", 16384)
    report = simulator.measure(step, link=100e9)
    shortest_message = 2 * 8 * 16384 * 128 * 2 / 100e9
    assert report.collectives.total() == 6 and report.time - report.busy < shortest_message / 2


@on(2, HOLLOW)
@pytest.mark.parametrize("mode", MODES)
def test_no_mode_waits_or_makes_a_dense_mask(device, mode):
    core, own = parallel(line(device), mode, balanced=False), 16384
    documents = torch.zeros(1, own, dtype=torch.int64, device=device)
    for mask in (AttentionMask(), AttentionMask(window=4096), AttentionMask(document_ids=documents)):
        step = training_step(core, device, "bfloat16", own, mask, width=16)
        simulator.report()
        before, report = simulator.report().peak, simulator.measure(step, warm_ups=0)
        assert not (report.syncs or report.faults or report.warnings)
        assert report.peak - before < own * own, "a boolean mask of this rank's queries alone would take twice that"
        if mask.document_ids is None:
            assert sum(attention_kernels(report).values()) <= 10


@on(1, ("hollow-cuda",))
def test_grouped_heads_never_reach_the_quadratic_kernel(platform, device):
    for dtype in (torch.float32, torch.bfloat16):
        for width, value_width, keys in ((64, 64, 32), (6, 6, 32), (24, 16, 32), (64, 64, 48)):
            shapes = (8, 32, width), (2, keys, width), (2, keys, value_width)
            inputs = [torch.zeros(1, *shape, dtype=dtype, device=device) for shape in shapes]
            for mask in (None, torch.ones(32, keys, dtype=torch.bool, device=device)):
                assert platform.ops.attention(*inputs, mask, True).shape == (1, 8, 32, value_width)
    assert not simulator.report().warnings
    query, key = (torch.zeros(1, heads, 32, 64, dtype=torch.bfloat16, device=device) for heads in (8, 2))
    assert simulator.measure(lambda: platform.ops.attention(query, key, key, None, True)).kernels.total() == 1
    torch.nn.functional.scaled_dot_product_attention(query.float(), key.float(), key.float(), enable_gqa=True)
    assert simulator.report().warnings, "torch's own choice is the quadratic kernel"
