"""Devices, their generators, and activations that wait on the host."""

import numpy as np
import pytest

from hyper_parallel.platform.api import DEVICE_TYPES
from tests.native import native

from .support import assert_equal, covers, leaf, noise, on_one_rank, require, verifies

VALUES = noise(0, shape=(3, 4))


@covers("device.available", "device.select", "comm.attach")
@on_one_rank
def test_devices_are_listed_and_a_missing_one_is_named(platform, device):
    available = platform.device.available()
    assert available.index("cpu") == len(available) - 1 and device in available and set(available) < set(DEVICE_TYPES)
    platform.device.select(device, 0)
    for missing in set(DEVICE_TYPES) - set(available):
        with pytest.raises(RuntimeError, match=f"no '{missing}' device"):
            platform.comm.attach(missing)
    with pytest.raises(ValueError, match="Unknown device type 'gpu'"):
        platform.comm.attach("gpu")


@covers("device.synchronize")
@on_one_rank
def test_queued_work_has_finished_after_synchronize(platform, device):
    array = np.zeros((300, 300), np.float32)
    target, ones = platform.memory.host_tensor(array), platform.memory.from_numpy(array + 1, device)
    platform.memory.write(target, ones @ ones @ ones)
    platform.device.synchronize(device)
    assert (array == 300**2).all()


@covers("device.manual_seed")
@on_one_rank
def test_a_seed_gives_the_weights_that_the_frameworks_own_seed_does(platform):
    def drawn(seed_with, seed):
        seed_with(seed)
        return platform.memory.to_numpy(native(platform).linear(4, 3).weight * 1), platform.device.rng_state()

    expected, state = drawn(native(platform).seed, 7)
    assert not np.allclose(drawn(platform.device.manual_seed, 8)[0], expected)
    weights, our_state = drawn(platform.device.manual_seed, 7)
    np.testing.assert_array_equal(weights, expected)
    assert our_state == state


@covers("device.rng_state", "device.set_rng_state")
@verifies("state.round-trip")
@on_one_rank
def test_a_generator_goes_back_to_a_saved_state(platform, device):
    saved = []
    for seed in (1, 2, 3):
        native(platform).seed(seed)
        saved.append((platform.device.rng_state(), native(platform).generator_state()))
    for state, expected in saved:
        assert {"cpu", device} <= set(state)
        platform.device.set_rng_state(state)
        require(native(platform).generator_state() == expected, "state.round-trip", "the generator is elsewhere")


@covers("device.repeatable_draws")
@on_one_rank
def test_repeatable_draws_leave_the_generator_alone(platform):
    native(platform).seed(5)
    before = native(platform).generator_state()
    with platform.device.repeatable_draws():
        assert native(platform).generator_state() == before
    assert native(platform).generator_state() == before


@covers("device.offload", "OffloadedTensor.prefetch", "OffloadedTensor.reload")
@verifies("layout.no-alias")
@on_one_rank
def test_an_offloaded_activation_comes_back_as_it_was(platform, device):
    memory, offload, x = platform.memory, platform.device.offload, leaf(platform, noise(0, shape=(64, 64)), device)
    expected = 2 * memory.to_numpy(x)
    with platform.autograd.record():
        assert offload(x) is None and offload(platform.ops.narrow(x * 2, 0, 1, 2)) is None
        for prefetches in (0, 1, 2):
            activation = x * 2
            held = offload(activation)
            assert_equal(platform, activation, expected, "layout.no-alias")
            memory.write(activation, memory.zeros((64, 64), "float32", device))
            for _ in range(prefetches):
                held.prefetch()
            assert_equal(platform, back := held.reload(), expected, "layout.no-alias")
            assert memory.device_of(back) == device
