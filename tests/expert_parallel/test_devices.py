"""Experts on the simulated accelerators: the CPU's results, and exact counts of syncs and kernels.

Ascend's grouped kernel takes every float dtype, and CUDA's only bfloat16. So on "cuda", float32 is padded or loops.
"""

import contextlib
import copy
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world
from tests import simulator
from tests.contract.test_expert_ops import check_products
from tests.tensor_parallel.compare import randomize

torch = pytest.importorskip("torch")

FLAVOURS = ("simulated", "simulated-cuda")
on_one_device = pytest.mark.ranks(1, backends=("torch",), links=FLAVOURS)
on_two_devices = pytest.mark.ranks(2, backends=("torch",), links=FLAVOURS)
EXPERTS, HIDDEN = 7, 8
ROUTINGS = {
    "skewed, with an idle expert": [2, -30, 0, 1, 0, -1, 0],
    "a rank that receives no tokens": [0, 0, 0, 0, -30, -30, -30],
    "one expert on each rank": [0, 30, 0, 0, 0, 30, 0],
}


def mixture(experts=EXPERTS, inner=16, top_k=2):
    """The logits of seven experts are the first features of each token. Any other number share the tokens evenly."""
    router = hp.RouterOptions(top_k, "sigmoid", z_loss_coef=0.01, bias_update_rate=0.01)
    layer = randomize(hp.MixtureOfExperts(HIDDEN, inner, experts, router))
    weight = layer.gate.weight.data
    weight.copy_(torch.eye(EXPERTS, HIDDEN) if experts == EXPERTS else weight / weight.norm(dim=1, keepdim=True))
    return layer


def batch(rank, bias=(0,) * EXPERTS):
    tokens = torch.randn(2, 9 + rank, HIDDEN, generator=torch.Generator().manual_seed(rank))
    return tokens + torch.tensor([*bias, 0]), torch.arange(9 + rank) >= torch.tensor([[20], [5]])


def step(layer, tokens, padding=None, autocast=False):
    tokens = tokens.detach().requires_grad_()
    with torch.autocast(tokens.device.type, torch.bfloat16) if autocast else contextlib.nullcontext():
        output = layer(tokens, padding)
    loss = output.float().square().mean() + hp.router_loss(layer)
    loss.backward()
    return output, loss, tokens.grad


def assert_close(found, expected, tolerance, what):
    found, expected = found.detach().cpu().float(), expected.detach().float()
    assert (found - expected).abs().max() <= tolerance * expected.abs().max(), what


def grouped_kernels(report):
    return report.kernels["_grouped_mm"] + report.kernels["npu_grouped_matmul"]


@on_two_devices
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_every_path_gives_the_results_of_the_cpu(device, precision):
    mesh, rank = hp.init_device_mesh(device, (2,)), hp.get_rank()
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    tolerance, autocast = 1e-5 if precision == "float32" else 5e-2, precision == "autocast"
    for routing, bias in ROUTINGS.items():
        reference, batches = mixture().to(dtype), [batch(each, bias) for each in range(2)]
        layers = {chunks: copy.deepcopy(reference).to(device) for chunks in (None, 2, 5)}
        expected = [step(reference, tokens.to(dtype), padding, autocast) for tokens, padding in batches][rank]
        for chunks, layer in layers.items():
            hp.parallelize_module(layer, mesh, hp.ExpertParallel(chunks=chunks))
            found = step(layer, batches[rank][0].to(device, dtype), batches[rank][1].to(device), autocast)
            for what, *pair in zip(("output", "loss", "gradient"), found, expected):
                assert_close(*pair, tolerance, f"{routing}, {chunks} chunks: the {what}")
            for name, matrix in layer.experts.named_parameters():
                whole = getattr(reference.experts, name).grad / 2
                assert_close(hp.full_grad(matrix, matrix.grad), whole, tolerance, f"{routing}, {chunks} chunks: {name}")
            assert hp.balance_experts(layer)[""].tolist() == reference.gate.tally.load.tolist()
    report = simulator.report()
    assert bool(grouped_kernels(report)) == (device == "npu" or precision != "float32")
    assert not report.faults


@on_two_devices
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layer_syncs_once_and_its_kernels_do_not_grow_with_the_experts(device, dtype):
    mesh, dtype = hp.init_device_mesh(device, (2,)), getattr(torch, dtype)
    tokens = torch.randn(2, 128, HIDDEN, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    padding = torch.zeros(2, 128, dtype=torch.bool, device=device)
    for chunks, recompute in (None, None), (2, "full"), (None, "selective"):
        reports = []
        for experts in (8, 128):
            layer = mixture(experts, top_k=8).to(device, dtype)
            hp.parallelize_module(layer, mesh, hp.ExpertParallel(chunks=chunks))
            model = hp.checkpoint_wrapper(layer, selective=recompute == "selective") if recompute else layer
            reports.append(report := simulator.measure(lambda model=model: step(model, tokens, padding)))
            assert report.syncs.total() == 1 and not report.faults, (chunks, recompute, report)
        few, many = (report.kernels.total() for report in reports)
        assert many <= 1.1 * few, (chunks, recompute)
    assert simulator.measure(lambda: hp.balance_experts(layer), warm_ups=0).syncs.total() == 1


@pytest.mark.ranks(2, backends=("torch",), links=("simulated",), fresh=True)
def test_no_count_travels_between_the_hosts(device):
    mesh = hp.init_device_mesh(device, (2,))
    spread, shared = mixture().to(device), mixture().to(device)
    hp.parallelize_module(shared, mesh, hp.RouterContextParallel())
    hp.parallelize_module(spread, mesh, hp.ExpertParallel())
    for layer in (spread, shared):
        step(layer, *[tensor.to(device) for tensor in batch(hp.get_rank())])
        assert hp.balance_experts(layer)[""].sum() == 2 * (9 + 10 + 2 * 5)
    assert current_world()._transport is None


@on_one_device
def test_with_all_experts_and_a_grouped_kernel_the_host_never_waits(device):
    tokens, padding = batch(0, ROUTINGS["skewed, with an idle expert"])
    for inner, has_kernel in (16, True), (12, device == "npu"):  # CUDA's needs rows of whole 16 bytes
        reference = mixture(inner=inner).bfloat16()
        layer, inputs = copy.deepcopy(reference).to(device), (tokens.to(device, torch.bfloat16), padding.to(device))
        report = simulator.measure(lambda layer=layer, inputs=inputs: step(layer, *inputs))
        assert (report.syncs.total(), grouped_kernels(report)) == ((0, 9) if has_kernel else (1, 0)), report
        assert not report.faults
        step(reference, tokens.bfloat16(), padding)
        for (name, found), expected in zip(layer.named_parameters(), reference.parameters()):
            assert_close(found.grad / 2, expected.grad, 5e-2, name)


@on_one_device
def test_a_split_backward_puts_off_the_gradients_of_the_experts(platform, device):
    layer = mixture().to(device, torch.bfloat16)
    tokens = batch(0)[0].to(device, torch.bfloat16).requires_grad_()
    output = layer(tokens)
    simulator.report()
    finish = platform.autograd.backward_inputs([output], [torch.ones_like(output)], tokens, list(layer.parameters()))
    assert grouped_kernels(simulator.report()) == 3
    finish()
    assert grouped_kernels(simulator.report()) == 3 and all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.ranks(1, backends=("torch",), links=("simulated-cuda",))
@pytest.mark.parametrize("generation", [8, 9, 10, 12])
def test_each_generation_of_gpus_gets_what_it_can_run(platform, device, generation):
    with mock.patch.object(torch.cuda.get_device_properties(), "major", generation):
        report = simulator.measure(lambda: check_products(platform, device, "bfloat16", 5e-2), warm_ups=0)
    assert bool(grouped_kernels(report)) == (generation in (9, 10))


@on_one_device
def test_the_kernel_gets_no_broadcast_or_misaligned_operand(platform, device):
    rows = torch.ones(1, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    matrices = torch.ones(1 + 2 * 8 * 16, dtype=torch.bfloat16, device=device)[1:].view(2, 8, 16).requires_grad_()
    platform.ops.grouped_matmul(rows, matrices, torch.tensor([0, 1], device=device)).sum().backward()
    assert (rows.grad == 16).all() and np.array_equal(matrices.grad.cpu().float().mean((1, 2)), [0, 1])


@on_one_device
def test_the_simulated_kernels_refuse_what_the_real_ones_do(device):
    rows = torch.ones(16, 8, dtype=torch.bfloat16, device=device)
    matrices, ends = rows.view(2, 8, 8), torch.tensor([3, 16], device=device)

    def on_npu(left, right, ends, group_type):
        return torch.ops.npu.npu_grouped_matmul([left], [right], group_list=ends, split_item=3, group_type=group_type)

    refusals = {
        "cuda": {
            "int32": lambda: torch._grouped_mm(rows, matrices, ends),
            "strides should be multiple": lambda: torch._grouped_mm(rows, rows.view(4, 8, 4)[:2], ends.int()),
            "Invalid strides": lambda: torch._grouped_mm(rows[:1].expand(16, 8), matrices, ends.int()),
            "dynamic dimension": lambda: torch._grouped_mm(rows.T.contiguous(), rows, ends.int()),
        },
        "npu": {
            "int64": lambda: on_npu(rows, matrices, ends.int(), 0),
            "must be transposed": lambda: on_npu(rows.T.contiguous(), rows, ends, 2),
            "must cover": lambda: on_npu(rows, matrices, ends - 1, 0),
        },
    }
    for message, call in refusals[device].items():
        with pytest.raises(RuntimeError, match=message):
            call()
    if device == "cuda":
        assert simulator.measure(lambda: torch._grouped_mm(rows.half(), matrices.half(), ends.int())).syncs.total() == 1
