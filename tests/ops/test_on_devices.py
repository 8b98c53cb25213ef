"""What AdamW, dropout and the layers' ops cost on a device, and that they give the host's numbers there."""

import numpy as np
import pytest

from hyper_parallel import (
    AdamW,
    ColwiseParallel,
    ParallelDropout,
    Shard,
    clip_grad_norm_,
    init_device_mesh,
    parallelize_module,
)
from hyper_parallel.nn import Dropout, Init, Layer, Linear, dropout_keys
from tests import simulator
from tests.native import native
from tests.optim.test_adamw import SETTINGS, draw, expected_after, train

LINKS = ("simulated", "simulated-cuda")


def cost(platform, step):
    """The kernels by name and the host's waits, of a third call. MindSpore counts only Ascend's own kernels."""
    if platform.name == "torch":
        report = simulator.measure(step, warm_ups=2)
        assert not report.faults
        return report.kernels, list(report.syncs)
    from tests.harness.stand_in_device import kernels, syncs

    step()
    step()
    kernels.clear()
    syncs.clear()
    step()
    return kernels.copy(), syncs.copy()


@pytest.mark.ranks(1, links=LINKS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-5), ("float16", 1e-2)])
def test_adamw_is_the_papers(platform, device, dtype, tolerance):
    for values, expected in zip(train(platform, device, dtype), expected_after(4), strict=True):
        np.testing.assert_allclose(values, expected, tolerance, tolerance)


@pytest.mark.ranks(1, links=LINKS)
def test_a_clipped_step_is_fused_and_never_waits(platform, device):
    arrays = [*draw(0), np.zeros((0, 2), np.float32)]
    parameters = [platform.modules.new_parameter(platform.memory.from_numpy(array, device)) for array in arrays]
    grads, optimizer = [platform.memory.from_numpy(array, device) for array in arrays], AdamW(parameters, **SETTINGS)

    def step():
        clip_grad_norm_(parameters, 1.0, grads=grads)
        optimizer.param_groups[0]["lr"] /= 2
        optimizer.step(grads)

    kernels, syncs = cost(platform, step)
    assert not syncs
    assert [count for name, count in kernels.items() if "adamw" in name] == [1 if platform.name == "torch" else 3]


@pytest.mark.ranks(1, links=LINKS)
def test_dropout_uploads_once_and_drops_what_the_host_does(platform, device):
    memory, layer = platform.memory, Dropout(0.25, init=Init(3, "drop"))
    arrays = np.ones((2, 5, 8), np.float32), dropout_keys(1, np.arange(2), 5)
    inputs = [memory.from_numpy(array, device) for array in arrays]
    kernels, syncs = cost(platform, lambda: layer(*inputs))
    assert not syncs and not [name for name in kernels if "h2d" in name]
    factor, offset = layer.init.generator().integers(1, prime := 2**24 - 3, (2, 8))
    kept = (((arrays[1][..., None] * factor + offset) % prime) ** 2 + offset) % prime >= round(prime / 4)
    np.testing.assert_allclose(memory.to_numpy(layer(*inputs)), kept / 0.75, 1e-6)


class Dropping(Layer):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.drop = Linear(6, 13, init=Init()), dropout

    def forward(self, x):
        return self.drop(self.up(x) * 0 + 1)


@pytest.mark.ranks(2, links=("simulated",))
def test_parallel_dropout_never_waits(platform, device):
    mesh, ones = init_device_mesh(device, (2,)), platform.memory.from_numpy(np.ones((4, 6), np.float32), device)
    layer = Dropping(native(platform).dropout(0.5))
    layer = layer.to(device) if platform.name == "torch" else layer
    parallelize_module(layer, mesh, {"up": ColwiseParallel(), "drop": ParallelDropout(input_layouts=Shard(-1))})
    assert not cost(platform, lambda: layer(ones))[1]
    assert set(platform.memory.to_numpy(layer(ones)).flat) == {0, 2}


@pytest.mark.ranks(1, backends=("mindspore",), links=("simulated",))
@pytest.mark.parametrize(("length", "fused"), [(4, 1), (1, 0)])
def test_mindspore_uses_ascends_kernels_within_their_limits(platform, device, length, fused):
    ops, values = platform.ops, np.random.default_rng(0).standard_normal((2, 8, length, 8), np.float32)
    results = []

    def step():
        x, table, weight = (platform.memory.from_numpy(a, device) for a in (values, values[:1, :1], values[0, 0, 0]))
        ops.where(x > 0, ops.pad(ops.swiglu(x, ops.rms_norm(x, weight, 0.5)), 0, 0, 0), -1)
        results.append(ops.rotary(x, table, table))

    kernels, syncs = cost(platform, step)
    assert not syncs and [kernels[name] for name in ("rms_norm", "swiglu", "rotary", "full")] == [1, 1, fused, 3]
    turned = np.concatenate((-values[..., 4:], values[..., :4]), -1)
    np.testing.assert_allclose(platform.memory.to_numpy(results[1]), (values + turned) * values[:1, :1], 1e-5, 1e-6)
