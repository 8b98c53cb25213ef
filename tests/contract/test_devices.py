"""Devices, their generators, and activations that wait on the host."""

import os

import numpy as np
import pytest

from hyper_parallel.platform.api import DEVICE_TYPES
from tests.native import native

from .support import assert_equal, covers, leaf, noise, on_one_rank, require, verifies

VALUES = noise(0, shape=(3, 4))


@covers("device.available", "device.count", "device.name", "device.select", "comm.attach")
@on_one_rank
def test_devices_are_listed_and_a_missing_one_is_named(platform, device):
    available = platform.device.available()
    assert available.index("cpu") == len(available) - 1 and device in available and set(available) < set(DEVICE_TYPES)
    platform.device.select(device, 0)
    assert platform.device.count("cpu") == 1 and platform.device.count(device) >= 1
    assert platform.device.name("cpu") == "cpu" and platform.device.name(device)
    assert (platform.device.name(device) == device) == (device != "cuda")
    for missing in set(DEVICE_TYPES) - set(available):
        assert platform.device.count(missing) == 0
        with pytest.raises(RuntimeError, match=f"no '{missing}' device"):
            platform.comm.attach(missing)
    with pytest.raises(ValueError, match="Unknown device type 'gpu'"):
        platform.comm.attach("gpu")


@covers("device.total_memory")
@on_one_rank
def test_the_size_of_memory_is_in_bytes(platform, device):
    assert platform.device.total_memory("cpu") == os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    size = platform.device.total_memory(device)
    assert size >= 1 << 28 or (size, device) == (0, "npu")  # which a framework may not tell


@covers("device.synchronize")
@on_one_rank
def test_queued_work_has_finished_after_synchronize(platform, device):
    array = np.zeros((300, 300), np.float32)
    target, ones = platform.memory.host_tensor(array), platform.memory.from_numpy(array + 1, device)
    platform.memory.write(target, ones @ ones @ ones)
    platform.device.synchronize(device)
    assert (array == 300**2).all()


@covers("device.current_stream", "device.side_stream", "device.use_stream", "Stream.record_event", "Stream.wait_event")
@verifies("layout.stream-safe")
@on_one_rank
def test_a_side_stream_forks_from_the_current_one_and_joins_it(platform, device):
    """On the simulated device, a wait that is missing shows as a race."""
    devices, memory = platform.device, platform.memory
    main, side = devices.current_stream(device), devices.side_stream(device, "tried")
    assert side == devices.side_stream(device, "tried") and (side == main) == (device == "cpu")
    source, target = memory.from_numpy(VALUES, device) * 2, memory.zeros(VALUES.shape, "float32", device)
    side.wait_event(main.record_event())
    with devices.use_stream(side):
        assert devices.current_stream(device) == side
        memory.write(target, source * 3)
    assert devices.current_stream(device) == main
    main.wait_event(side.record_event())
    assert_equal(platform, target + 1, VALUES * 2 * 3 + 1, "layout.stream-safe")


@covers("memory.empty", "device.copy_async", "Stream.record_event", "Event.query", "Event.synchronize")
@verifies("layout.stream-safe", "layout.no-alias")
@on_one_rank
def test_queued_copies_cast_and_cross_the_bus_and_have_ended_with_an_event(platform, device):
    devices, memory, values = platform.device, platform.memory, np.arange(12, dtype=np.float32).reshape(3, 4)
    dtypes = ["float32", "float16", "float32"]
    sources = [memory.pinned(memory.from_numpy(values + i, "cpu")) for i in range(3)]
    there = [memory.empty((3, 4), dtype, device) for dtype in dtypes]
    beside = [memory.empty((3, 4), "float16", device) for _ in dtypes]
    back = [memory.empty((3, 4), dtype, "cpu", pinned=True) for dtype in reversed(dtypes)]
    assert [(t.shape, memory.dtype_name(t), memory.device_of(t)) for t in there] == [
        ((3, 4), d, device) for d in dtypes
    ]
    for targets, origins in ((there, sources), (beside, there), (back, beside)):
        devices.copy_async(targets, origins)
    event = devices.current_stream(device).record_event()
    event.synchronize()
    assert event.query() is True
    for i, (source, result) in enumerate(zip(sources, back)):
        require((memory.host_array(result) == values.ravel() + i).all(), "layout.stream-safe", "read too early")
        assert_equal(platform, source, values + i, "layout.no-alias")


@covers("device.upload")
@verifies("layout.no-alias")
@on_one_rank
def test_an_uploaded_tensor_keeps_its_values_and_passes_its_gradient_back(platform, device):
    memory, host = platform.memory, platform.memory.pinned(platform.memory.from_numpy(VALUES, "cpu"))
    moved = platform.device.upload(host, device)
    if device != "cpu":
        memory.host_array(host)[:] = 0
    assert memory.device_of(moved) == device
    assert_equal(platform, moved, VALUES, "layout.no-alias")
    x = leaf(platform, VALUES, "cpu")
    _, (grad,) = platform.autograd.value_and_grad(lambda: platform.ops.sum(platform.device.upload(x, device) * 3), [x])
    assert_equal(platform, grad, np.full_like(VALUES, 3), "layout.no-alias")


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


@covers("device.seeded_draws")
@on_one_rank
def test_seeded_draws_follow_their_seed_and_move_the_state(platform, device):
    ones = platform.memory.zeros((256,), "float32", device) + 1

    def drawn(seed):
        with platform.device.seeded_draws(seed):
            before = platform.device.rng_state()
            masks = [platform.memory.to_numpy(native(platform).dropout(0.5)(ones)).tobytes() for _ in range(2)]
            assert platform.device.rng_state() != before and masks[0] != masks[1]
        return masks

    assert drawn(5) == drawn(5) != drawn(6)
    with platform.device.seeded_draws(5):  # as the framework's own recompute does
        state, first = platform.device.rng_state(), platform.memory.to_numpy(native(platform).dropout(0.5)(ones))
        platform.device.set_rng_state(state)
        np.testing.assert_array_equal(platform.memory.to_numpy(native(platform).dropout(0.5)(ones)), first)
    native(platform).seed(5)
    expected = native(platform).generator_state()
    with platform.device.seeded_draws(5):
        assert native(platform).generator_state() == expected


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
            platform.device.synchronize(device)  # the copy may still be reading
            memory.write(activation, memory.zeros((64, 64), "float32", device))
            for _ in range(prefetches):
                held.prefetch()
            assert_equal(platform, back := held.reload(), expected, "layout.no-alias")
            assert memory.device_of(back) == device
