"""The released groupings of the platform's members still work, with the signatures that they had."""

from types import SimpleNamespace

import numpy as np

from tests.native import native

from .support import leaf, module_of, noise, on_one_rank

VALUES = noise(0, shape=(3, 4))


@on_one_rank
def test_tape(platform, device):
    tape, anchor, weight = platform.tape, leaf(platform, VALUES, device), leaf(platform, VALUES + 1, device)
    seed = platform.memory.from_numpy(VALUES + 2, device)
    for run in (tape.backward, lambda **arguments: tape.backward_inputs(**arguments)()):
        with tape.record():
            output = anchor * weight
        (grad,) = run(outputs=[output], grads=[seed], anchor=anchor, weights=[weight]) or [
            platform.modules.grad(weight)
        ]
        np.testing.assert_allclose(platform.memory.to_numpy(grad), VALUES * (VALUES + 2), 1e-6)
        platform.modules.set_grad(weight, None)


@on_one_rank
def test_recompute(platform, device):
    recompute, memory, x, log = platform.recompute, platform.memory, leaf(platform, VALUES, device), []
    norm = native(platform).batch_norm(3)

    def loss():
        hidden = recompute.uncompiled(lambda a, b: a * b, x, 2)
        recompute.before_backward(tensor=hidden, callback=lambda: log.append("reached"))
        parked = recompute.park(tensor=hidden)
        parked.prefetch()
        np.testing.assert_allclose(memory.to_numpy(parked.fetch()), 2 * VALUES, 1e-6)
        assert recompute.park(x) is None
        return platform.ops.sum(hidden * recompute.stand_in(tensor=hidden, requires_grad=False))

    np.testing.assert_allclose(memory.to_numpy(platform.autograd.value_and_grad(loss, [x])[1][0]), 4 * VALUES, 1e-6)
    assert log == ["reached"]
    conditions = recompute.conditions(module=norm)
    with platform.autograd.no_grad(), conditions(), recompute.repeatable_draws():
        assert platform.autograd.is_recording()
    assert any("mean" in key for table in recompute.state_tables(module=norm) for key in table)


@on_one_rank
def test_random_states(platform):
    recompute, training_state, own = platform.recompute, platform.training_state, native(platform)
    own.seed(1)
    expected, whole, of_host = own.generator_state(), recompute.random_state(), training_state.random_state("cpu")
    assert isinstance(of_host, bytes)
    own.seed(2)
    recompute.set_random_state(state=whole)
    assert own.generator_state() == expected
    own.seed(2)
    training_state.set_random_state(device_type="cpu", state=of_host)
    assert own.generator_state() == expected


@on_one_rank
def test_layers_and_kernels_save_through_the_hooks(platform, device):
    x, constant, seen = leaf(platform, VALUES, device), platform.memory.from_numpy(VALUES + 1, device), []
    node = SimpleNamespace(forward=lambda x: (x * x, [x * 2]), backward=lambda grad, saved: [grad * saved[0]])
    kernel = SimpleNamespace(
        forward=lambda a, b: a * b,
        saves=lambda inputs: inputs[1:],
        backward=lambda grad, saved, needed: seen.append(list(needed)) or [grad * saved[0], None],
    )

    def loss():
        with platform.autograd.swap_saved(lambda tensor: seen.append(tuple(tensor.shape))):
            squares = platform.layers.apply_saving(node=node, inputs=[x])
            return platform.ops.sum(platform.native.apply(kernel=kernel, inputs=[squares, constant]))

    value, (grad,) = platform.autograd.value_and_grad(loss, [x])
    np.testing.assert_allclose(float(value), (VALUES**2 * (VALUES + 1)).sum(), 1e-5)
    np.testing.assert_allclose(platform.memory.to_numpy(grad), 2 * VALUES * (VALUES + 1), 1e-5)
    assert seen.count((3, 4)) >= 2 and seen[-1] == [True, False]
    assert platform.layers.facts(module=native(platform).dropout(0.25)).rate == 0.25


@on_one_rank
def test_raw_memory(platform):
    raw, x = platform.native, platform.memory.host_tensor(array := VALUES.copy())
    assert raw.is_plain(tensors=[x], dtype="float32") and not raw.is_plain([x], "float16")
    assert (raw.address(tensor=x), tuple(raw.strides(tensor=x))) == (array.ctypes.data, (4, 1))
    assert raw.mark_changed(tensors=[x]) is None and set(raw.slow_on_host) <= set(dir(platform.ops))


@on_one_rank
def test_members_that_moved_to_modules(platform, device):
    role, norm, module = platform.training_state, native(platform).norm(3), module_of(platform, None)
    weight, is_drawn = platform.ops.lazy_parameter(shape=(3, 4), dtype="float32", draw=lambda: VALUES)
    assert native(platform).is_leaf_parameter(weight) and (tuple(weight.shape), type(is_drawn)) == ((3, 4), bool)
    assert [role.portable_key(module=norm, key=key) for key in native(platform).parameters(norm)] == ["weight", "bias"]
    for name, persistent in (("kept", True), ("cache", False)):
        module.register_buffer(name, platform.memory.zeros((1,), "float32", device), persistent=persistent)
    assert role.persistent_buffers(module=module) == ["kept"]
