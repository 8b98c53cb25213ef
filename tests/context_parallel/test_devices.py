"""Attention on the simulated accelerator, through CUDA's and Ascend's kernels."""

import functools

import pytest

import hyper_parallel as hp
from hyper_parallel.context_parallel.collective import gathered_attention, ulysses_attention
from hyper_parallel.context_parallel.masks import whole_mask
from hyper_parallel.context_parallel.ring import ring_attention
from hyper_parallel.context_parallel.style import MODES
from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.nn import AttentionCore, AttentionMask
from tests import simulator
from tests.contract.support import noise
from tests.contract.test_attention import check_blocks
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


def with_known_lengths(mesh, mode, own, balanced=True):
    """A hollow device cannot tell the ranks each other's lengths."""
    group, held = mesh.get_group(), Arrangement.of(own * mesh.size(), mesh.size(), balanced)

    def core(query, key, value, mask):
        mask = whole_mask(mask or AttentionMask(), group, held, "a core")
        if mode == "ulysses":
            return ulysses_attention(query, key, value, functools.partial(AttentionCore(), mask=mask), group, held)
        return (ring_attention if mode == "ring" else gathered_attention)(query, key, value, mask, 0.1, group, held)

    return core


def training_step(core, device, dtype, length, mask=None, width=128):
    """With the heads of Llama 3 8B."""
    kind = {"dtype": getattr(torch, dtype), "device": device}
    inputs = [torch.zeros(1, length, heads, width, **kind, requires_grad=True) for heads in (32, 8, 8)]
    grad = torch.zeros(1, 32, length, width, **kind)
    return lambda: torch.autograd.grad(core(*[x.transpose(1, 2) for x in inputs], mask), inputs, grad)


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
    report = simulator.measure(training_step(with_known_lengths(line(device), "ring", 8192), device, dtype, 8192))
    # Of the eight pairs of runs that a rank meets, three are hidden.
    assert attention_kernels(report) == dict.fromkeys(KERNELS[device, dtype], 5)
    assert report.kernels.total() <= 125, report.kernels
    assert not (report.syncs or report.faults or report.warnings or report.kernels["h2d"])
    block = 2 * 8 * 8192 * 128  # forward and backward, and its gradient once
    assert sum(report.wire.values()) == block * (2 * getattr(torch, dtype).itemsize + 4)
    assert report.collectives.total() == 3


@on(3, ("hollow-cuda",))
def test_every_message_of_the_ring_travels_during_a_kernel(device):
    step = training_step(with_known_lengths(line(device), "ring", 16384), device, "bfloat16", 16384)
    report = simulator.measure(step, link=100e9)
    shortest_message = 2 * 8 * 16384 * 128 * 2 / 100e9
    assert report.collectives.total() == 6 and report.time - report.busy < shortest_message / 2


@on(2, HOLLOW)
@pytest.mark.parametrize("mode", MODES)
def test_no_mode_makes_a_dense_mask(device, mode):
    own = 16384
    core = with_known_lengths(line(device), mode, own, balanced=False)
    documents = torch.zeros(1, own, dtype=torch.int64, device=device)
    for mask in (AttentionMask(), AttentionMask(window=4096), AttentionMask(document_ids=documents)):
        step = training_step(core, device, "bfloat16", own, mask, width=16)
        simulator.report()
        before, report = simulator.report().peak, simulator.measure(step, warm_ups=0)
        assert not (report.syncs or report.faults or report.warnings)
        assert report.peak - before < own * own, "a boolean mask of this rank's queries alone would take twice that"
        if mask.document_ids is None:
            assert sum(attention_kernels(report).values()) <= 10


@on(2, FLAVOURS)
@pytest.mark.parametrize("mode", MODES)
def test_no_mode_waits_in_a_steady_step(device, mode):
    mesh = line(device)
    core = hp.parallelize_module(AttentionCore(), mesh, hp.ContextParallel(mode))
    x = hp.shard_sequence(torch.ones(1, 2, 11, 8, device=device), mesh, 2).requires_grad_()
    mask = AttentionMask(window=7, padding=hp.shard_sequence(torch.ones(1, 11, device=device) < 0, mesh))
    report = simulator.measure(lambda: core(x, x, x, mask).sum().backward(), warm_ups=2)
    assert not (report.syncs or report.faults)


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


@on(1, ("simulated-cuda",))
def test_a_window_works_under_autocast_recompute_and_the_compiler(device):
    from torch.utils.checkpoint import checkpoint

    core, mask = AttentionCore(), AttentionMask(window=5)
    inputs = [torch.from_numpy(noise(i, shape=(1, 2, 12, 8))).to(device).requires_grad_() for i in range(3)]

    def attend(query, key, value):
        with torch.autocast(device, torch.float16):
            return core(query, key, value.half(), mask)

    expected = torch.autograd.grad(core(*inputs, mask).square().sum(), inputs)
    for run in (
        attend,
        functools.partial(checkpoint, attend, use_reentrant=False),
        torch.compile(attend, backend="eager"),
    ):
        simulator.report()
        grads = torch.autograd.grad(run(*inputs).square().sum(), inputs)
        assert set(attention_kernels(simulator.report())) == {*KERNELS["cuda", "bfloat16"]}
        torch.testing.assert_close([x.cpu() for x in grads], [x.cpu() for x in expected], rtol=0, atol=2e-2)
