"""The router's losses against Megatron's, and the expert bias.

The figures in megatron_router_losses.json were computed with NVIDIA's megatron-core 0.16.1.
"""

import importlib
import json
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest

import hyper_parallel as hp
from tests.expert_parallel.test_layer import HIDDEN, mixture
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import assert_near, parameters, sgd_step, to_numpy
from tests.tensor_parallel.test_styles import draw, line

CASES = json.loads(Path(__file__).with_name("megatron_router_losses.json").read_text())["cases"]


def assert_as_megatron(actual, expected, case):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6, err_msg=case["name"])


def routed(case, mesh, **coefficients):
    """The loss, its gradient in the logits and the load, where the ranks of `mesh` share the sequence."""
    platform, device = hp.get_platform(), mesh.device_type
    memory, logits = platform.memory, np.float32([case["logits"]])
    router = hp.RouterOptions(case["top_k"], case["score_function"], **coefficients)
    layer = native.placed(hp.MixtureOfExperts(4, 2, 4, router), device)
    memory.write(layer.gate.weight, memory.from_numpy(np.eye(4, dtype=np.float32), "cpu"))
    hp.parallelize_module(layer, mesh, hp.RouterContextParallel())
    padding = np.arange(logits.shape[1])[None] >= logits.shape[1] - case["padding_tokens_at_end"]
    own, own_padding = (hp.shard_sequence(memory.from_numpy(array, device), mesh) for array in (logits, padding))
    leaf = platform.modules.new_parameter(own)

    def loss():
        layer(leaf, own_padding)
        return hp.router_loss(layer)

    value, (grad,) = platform.autograd.value_and_grad(loss, [leaf])
    # The objective is the mean of the ranks' losses.
    return float(value), to_numpy(hp.gather_sequence(grad, mesh))[0] / mesh.size(), hp.balance_experts(layer)[""]


@pytest.mark.ranks(1, 3)
def test_the_losses_are_megatron_s_however_the_sequence_is_cut(device):
    for case in CASES:
        loss, grad, load = routed(case, line(device), balance_loss_coef=1.0)
        assert_as_megatron(loss, case["load_balance_loss"], case)
        assert_as_megatron(grad, case["load_balance_grad"], case)
        assert load.tolist() == case["tokens_per_expert"]
        assert_as_megatron(routed(case, line(device), balance_loss_coef=0.0, z_loss_coef=1.0)[0], case["z_loss"], case)


@pytest.mark.ranks(1)
def test_the_loss_is_the_mean_over_sequences_and_is_taken_once(device):
    layer, tokens = mixture(device), draw(device, 0, 3, 6, HIDDEN)

    def loss(tokens):
        layer(tokens)
        return float(to_numpy(hp.router_loss(layer)))

    assert loss(tokens) == pytest.approx(np.mean([loss(tokens[i : i + 1]) for i in range(3)]), rel=1e-5)
    assert hp.router_loss(layer) is None


@pytest.mark.ranks(1)
@pytest.mark.parametrize("recompute", [False, True])
def test_the_loss_covers_each_recorded_call_once(platform, device, recompute):
    layer = hp.checkpoint_wrapper(mixture(device)) if recompute else mixture(device)
    batches = [draw(device, seed, 1, 5 + seed % 2, HIDDEN) for seed in range(10)]

    def one_by_one():
        return sum(layer(tokens).sum() * 0.01 + hp.router_loss(layer) for tokens in batches)

    def together():
        total = sum(layer(tokens).sum() * 0.01 for tokens in batches)
        with platform.autograd.no_grad():  # a teacher's pass, whose loss nobody takes, and an evaluation
            layer(batches[0])
            assert float(to_numpy(hp.router_loss(layer))) == alone
            layer(batches[1])
        return total + hp.router_loss(layer)

    with platform.autograd.no_grad():
        layer(batches[0])
        alone = float(to_numpy(hp.router_loss(layer)))
    expected, expected_grads = sgd_step(layer, one_by_one, 0)
    sgd_step(layer, lambda: (layer(batches[1]).sum(), layer(batches[2]))[0], 0)  # a step that never takes the loss
    value, grads = sgd_step(layer, together, 0)
    assert_near(value, expected, "the loss")
    for name, grad in grads.items():
        assert_near(grad, expected_grads[name], name)
    assert hp.router_loss(layer) is None


@pytest.mark.ranks(1)
def test_forwards_that_are_no_part_of_the_step_do_not_count(platform, device):
    layer, (first, second) = mixture(device), (draw(device, seed, 1, 5, HIDDEN) for seed in range(2))
    repeated = native.module(lambda self, x: self.layer(x) + self.layer(x), layer=layer)
    with platform.autograd.no_grad():
        layer(second)
        alone = to_numpy(hp.router_loss(layer))
        repeated(first), repeated(second)
        np.testing.assert_allclose(to_numpy(hp.router_loss(layer)), 2 * alone, rtol=1e-5)
    if native.is_torch():
        _, kept = layer(first).sum().item(), layer(second)
        assert kept.requires_grad and hp.router_loss(layer).item() == pytest.approx(float(alone))


@pytest.mark.ranks(1)
def test_a_counted_forward_that_backward_passes_by_is_reported(device):
    layer, (first, second) = mixture(device), (draw(device, seed, 1, 5, HIDDEN) for seed in range(2))

    def loss(count):
        outputs = layer(first), layer(second)
        return sum(output.sum() for output in outputs[-count:]) + hp.router_loss(layer)

    with warnings.catch_warnings(action="error", category=UserWarning):
        sgd_step(layer, lambda: loss(2), 0)
    with pytest.warns(UserWarning, match="still held, but is no part of this loss"):
        sgd_step(layer, lambda: loss(1), 0)


@pytest.mark.ranks(1, backends=("torch",))
def test_forwards_whose_loss_nobody_takes_do_not_pile_up(device):
    layer, inputs = mixture(device), []
    for seed in range(12):
        tokens = draw(device, seed, 1, 5, HIDDEN).requires_grad_()
        inputs.append(weakref.ref(tokens))
        layer(tokens)
    assert [reference() is not None for reference in inputs] == [False] * 11 + [True]
    with pytest.warns(UserWarning, match="leaves out earlier forwards"):
        last = hp.router_loss(layer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer(tokens), layer(tokens)
        assert hp.router_loss(layer).item() == pytest.approx(2 * last.item())


@pytest.mark.ranks(1)
def test_a_cast_and_a_checkpoint_keep_the_bias_bit_for_bit(platform, device, tmp_path):
    def halved(layer):
        return layer.half() if native.is_torch() else layer.to(dtype=importlib.import_module("mindspore").float16)

    layer, bias = mixture(device, bias_update_rate=1e-4), np.float32(1 + 1e-4 * np.arange(5))
    platform.memory.write(layer.gate.expert_bias, platform.memory.from_numpy(bias, "cpu"))
    hp.save_checkpoint(tmp_path / "step", halved(layer))
    hp.load_checkpoint(tmp_path / "step", resumed := halved(mixture(device, bias_update_rate=1e-4)))
    assert platform.memory.dtype_name(resumed.gate.weight) == "float16"
    assert to_numpy(resumed.gate.expert_bias).tobytes() == bias.tobytes()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recompute", [None, "full", "selective"])
def test_the_bias_moves_once_a_step_and_evens_the_load(platform, device, recompute):
    layer = mixture(device, score_function="sigmoid", bias_update_rate=0.05)
    model = hp.checkpoint_wrapper(layer, selective=recompute == "selective") if recompute else layer
    skew = platform.memory.from_numpy(np.float32([2, 0, -1, 1, -2, 0, 0, 0]), device)
    batches = [draw(device, 2 * hp.get_rank() + number, 1, 40, HIDDEN) + skew for number in range(2)]
    loads = []
    for _ in range(6):
        before = to_numpy(layer.gate.expert_bias)
        for tokens in batches:
            platform.autograd.value_and_grad(lambda x=tokens: model(x).sum(), list(parameters(model).values()))
        with platform.autograd.no_grad():
            model(batches[0])  # an evaluation counts for nothing
        (load,) = hp.balance_experts(model).values()
        assert load.sum() == 2 * 2 * 40 * 2
        np.testing.assert_allclose(to_numpy(layer.gate.expert_bias) - before, 0.05 * np.sign(64 - load), atol=1e-6)
        loads.append(load)
    assert loads[-1].std() < loads[0].std() / 2


@pytest.mark.ranks(1)
def test_small_steps_of_the_bias_survive_a_cast_to_16_bits(platform, device):
    layer = mixture(device, bias_update_rate=1e-4)
    platform.modules.buffer_table(layer.gate)["expert_bias"] = platform.memory.from_numpy(
        np.ones(5, np.float16), device
    )
    tokens = draw(device, 0, 1, 7, HIDDEN)
    platform.autograd.value_and_grad(lambda: layer(tokens).sum(), list(parameters(layer).values()))
    (load,) = hp.balance_experts(layer).values()
    np.testing.assert_allclose(to_numpy(layer.gate.expert_bias), 1 + 1e-4 * np.sign(14 / 5 - load), 1e-6)


@pytest.mark.ranks(1)
def test_the_framework_s_own_recompute_counts_once_or_is_refused(platform, device):
    layer, tokens = mixture(device), platform.modules.new_parameter(draw(device, 0, 1, 7, HIDDEN))

    def differentiate(layer, reentrant):
        if native.is_torch():
            from torch.utils.checkpoint import checkpoint

            return checkpoint(layer, tokens, use_reentrant=reentrant).sum().backward()
        from mindspore import recompute

        leaves = list(parameters(layer).values())
        return platform.autograd.value_and_grad(lambda: recompute(layer, tokens, use_reentrant=reentrant).sum(), leaves)

    differentiate(layer, reentrant=False)
    assert hp.balance_experts(layer)[""].sum() == 14
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        differentiate(mixture(device), reentrant=True)
