"""What a host with one accelerator can show. `make test-gpu` runs this on a real one, and CI on the simulated one."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world
from tests import simulator
from tests.harness import links
from tests.harness.pool import clean_environment
from tests.harness.rank import simulate
from tests.simulator import autoload

from .test_layouts import BF16, CUDA_LAYOUTS, LAYOUTS, PP, STEPS, TP, expected_losses, new_trainer  # noqa: F401

SHARING = {"HYPER_PARALLEL_SHARE_DEVICES": "1"}
ALL_LAYOUTS = {**LAYOUTS, **CUDA_LAYOUTS}


def pytest_generate_tests(metafunc):
    if "layout" in metafunc.fixturenames:
        is_real = metafunc.config.getoption("device") != "cpu"
        metafunc.parametrize("layout", sorted(ALL_LAYOUTS, key=ALL_LAYOUTS.get) if is_real else ["ep_bf16"])


@pytest.fixture(scope="module")
def accelerator(request):
    """Its type, and whether it is simulated."""
    if (device := request.config.getoption("device")) != "cpu":
        return device, False
    if not links.exists("simulated-cuda", "torch") or request.config.getoption("no_simulator"):
        pytest.skip("needs the simulated device")
    return "cuda", True


@pytest.fixture(scope="module")
def ranks_of(pool, accelerator):
    """Ranks that share the device."""
    started = {}

    def of(size):
        if size not in started or not started[size].alive:
            started[size] = pool.fresh("torch", size, **SHARING)
            if accelerator[1]:
                started[size].run(simulate, "simulated-cuda", devices=1)
        return started[size]

    yield of
    for ranks in started.values():
        ranks.close()


def use_the_library_alone(device):
    """A group of one normally goes round the library. This one goes through it, with its streams and buckets."""
    from hyper_parallel.platform.torch.comm import device_link

    memory, world = hp.get_platform().memory, current_world()
    hp.get_platform().device.select(device, 0)
    group = device_link(world, device).group((world.rank,), "alone")
    # Small tensors share a bucket, and large ones are coalesced.
    arrays = [np.random.default_rng(n).integers(-100, 100, n).astype(np.float32) for n in (3, 1000, 2**20, 2**20 + 8)]
    tensors, shapes, narrow = (
        [memory.from_numpy(x, device) for x in arrays],
        [x.shape for x in arrays],
        ["bfloat16"] * 4,
    )
    calls = [
        (1, group.all_gather(tensors, shapes, "gathering")),
        (1, group.all_gather(tensors, shapes, "gathering in 16 bits", narrow)),
        (0.5, group.reduce_scatter(tensors, shapes, "reducing", scale=0.5)),
        (0.5, group.reduce_scatter(tensors, shapes, "reducing in 16 bits", "sum", 0.5, narrow, ["float32"] * 4)),
        (1, group.all_reduce(tensors, "summing")),
        (1, group.all_reduce(tensors, "finding the largest", "max")),
        (1, group.broadcast(tensors, 0, "broadcasting")),
        (1, group.all_to_all(tensors[0], [3], [3], "exchanging")),
    ]
    for factor, wait in calls:
        results = wait()
        assert results and all(memory.device_of(result) == device for result in results)
        for result, array in zip(results, arrays):
            np.testing.assert_array_equal(memory.to_numpy(result).astype(np.float32), factor * array)
    simulator.finish()


def test_each_collective_through_the_library_on_one_rank(pool, accelerator):
    with contextlib.closing(pool.fresh("torch", 2)) as ranks:
        if accelerator[1]:
            ranks.run(simulate, "simulated-cuda", devices=1)
        ranks.run(use_the_library_alone, accelerator[0])


def train(settings, device, folder):
    trainer = new_trainer(settings, device, folder)
    assert {(each.device.type, each.device.index) for each in trainer.parameters} == {(device, 0)}
    losses = [trainer.step()["loss"] for _ in range(STEPS)]
    simulator.finish()
    return losses


def test_ranks_that_share_a_device_train_as_one_cpu_does(ranks_of, accelerator, expected_losses, tmp_path, layout):  # noqa: F811
    size, settings = ALL_LAYOUTS[layout]
    for losses in ranks_of(size).run(train, settings, accelerator[0], tmp_path):
        assert losses == pytest.approx(expected_losses(settings), abs=2e-2 if BF16 in settings else 1e-4)


def test_verify_runs_tensor_and_pipeline_parallel_on_one_device(accelerator, tmp_path):
    device, is_simulated = accelerator
    settings = [f"--{word}" for word in f"{TP} {PP} train.accelerator.dp_shard=1 train.device={device}".split()]
    command = [sys.executable, "-m", "hyper_parallel", "verify", "demo", "--nproc=4", "--steps=2", "--json", *settings]
    environment = clean_environment(
        **SHARING, **(autoload.environment(flavour="cuda", devices=1) if is_simulated else {})
    )
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout[done.stdout.index("{") :])  # torch 2.9's gloo prints a greeting
    assert any(f"ran on {device}, where the ranks shared" in note for note in report["notes"])
