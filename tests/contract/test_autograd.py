"""Custom nodes, saved tensors and the backward pass."""

import gc
import weakref

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.platform import SavingNode
from tests.native import compiler, native

from .support import Violation, assert_equal, covers, leaf, module_of, noise, on_one_rank, require, verifies

VALUES = noise(0, shape=(3, 4))


class Scaling:
    """Gives its input times 2, 3 and 5."""

    def __init__(self, platform, log=None):
        self.autograd, self.log = platform.autograd, [] if log is None else log

    def forward(self, x):
        return x * 2, x * 3, x * 5

    def backward(self, *grads):
        self.log.append(self)
        self.given, self.backward_id = [grad is not None for grad in grads], self.autograd.backward_id()
        return (grads[0] * 7,)  # not the derivative, so that a recorded forward would show


def gradient(platform, loss, parameter):
    return platform.memory.to_numpy(platform.autograd.value_and_grad(loss, [parameter])[1][0])


@covers("autograd.apply", "autograd.requires_grad", "autograd.value_and_grad")
@on_one_rank
def test_a_node_replaces_the_gradient(platform, device):
    autograd, node, x = platform.autograd, Scaling(platform), leaf(platform, VALUES, device)

    def loss():
        used, unused, constant = autograd.apply(node, [x], constant=[2])
        assert [autograd.requires_grad(tensor) for tensor in (used, unused, constant)] == [True, True, False]
        return platform.ops.sum(used + constant)

    value, (grad,) = autograd.value_and_grad(loss, [x])
    assert float(value) == pytest.approx(7 * VALUES.sum(), rel=1e-5)
    assert (platform.memory.to_numpy(grad) == 7).all()
    assert node.given == [True, False, False]
    assert platform.modules.grad(x) is None


@on_one_rank
def test_an_output_after_a_constant_may_go_into_another_node(platform, device):
    autograd, x = platform.autograd, leaf(platform, VALUES, device)

    class Last(Scaling):
        def backward(self, *grads):
            return (grads[2],)

    def loss():
        *_, used = autograd.apply(Last(platform), [x], constant=[0, 1])
        return platform.ops.sum(autograd.apply(Scaling(platform), [used])[0])

    assert (gradient(platform, loss, x) == 7).all()


@on_one_rank
def test_an_unused_leaf_gets_nothing(platform, device):
    used, unused = leaf(platform, VALUES, device), leaf(platform, VALUES, device)
    _, (_, grad) = platform.autograd.value_and_grad(lambda: platform.ops.sum(used * used), [used, unused])
    assert grad is None or not platform.memory.to_numpy(grad).any()


@covers("autograd.no_grad", "autograd.is_recording", "autograd.untraced")
@on_one_rank
def test_no_grad_stops_the_recording_and_restores_it(platform, device):
    autograd, x = platform.autograd, leaf(platform, VALUES, device)

    def loss():
        assert autograd.is_recording()
        with autograd.no_grad():
            assert not autograd.is_recording()
            hidden = x * 5 + autograd.apply(Scaling(platform), [x])[0]
        assert autograd.is_recording() and not autograd.requires_grad(hidden)
        return platform.ops.sum(hidden + autograd.untraced(lambda a, b: a * b, x, 3))

    assert (gradient(platform, loss, x) == 3).all()


@covers("autograd.backward_id", "autograd.after_backward")
@on_one_rank
def test_nodes_run_in_reverse_order_within_one_pass_and_callbacks_after_them(platform, device):
    autograd, x, log = platform.autograd, leaf(platform, VALUES, device), []

    class Calling(Scaling):
        def backward(self, *grads):
            autograd.after_backward(lambda: log.append("end"))
            return super().backward(*grads)

    nodes, passes = [Scaling(platform, log), Scaling(platform, log), Calling(platform, log)], []

    def loss():
        first, second, third = (autograd.apply(node, [x])[0] for node in nodes)
        return platform.ops.sum(third + first * 2 + second)

    for _ in range(2):
        log.clear()
        assert (gradient(platform, loss, x) == 28).all()
        assert log == [*reversed(nodes), "end"]
        passes += {node.backward_id for node in nodes}
    assert len(passes) == len(set(passes) - {None}) == 2
    assert autograd.backward_id() is None


@on_one_rank
def test_a_node_is_freed_with_its_graph(platform, device):
    x, nodes = leaf(platform, VALUES, device), []

    def loss():
        node = Scaling(platform, log=type("Forgetful", (), {"append": lambda self, node: None})())
        nodes.append(weakref.ref(node))
        return platform.ops.sum(platform.autograd.apply(node, [x])[0])

    for _ in range(3):
        gradient(platform, loss, x)
    platform.device.synchronize(device)
    gc.collect()
    assert nodes[0]() is None


@covers("autograd.swap_saved", "autograd.is_swapping")
@on_one_rank
def test_backward_uses_what_a_swap_brings_back(platform, device):
    autograd, memory = platform.autograd, platform.memory
    x, weight = leaf(platform, VALUES, device), memory.from_numpy(VALUES + 1, device)

    def swap(saved):
        if memory.storage_key(saved) == memory.storage_key(weight):
            return lambda: memory.from_numpy(VALUES + 2, device)

    def loss():
        assert not autograd.is_swapping()
        with autograd.swap_saved(swap):
            assert autograd.is_swapping()
            return platform.ops.sum(x * weight + x * x)

    np.testing.assert_allclose(gradient(platform, loss, x), 3 * VALUES + 2, atol=1e-5)
    assert not autograd.is_swapping()


@verifies("autograd.saved-checked")
@on_one_rank
def test_a_saved_tensor_that_was_changed_raises(platform, device):
    x = leaf(platform, VALUES, device)

    def loss():
        with platform.autograd.swap_saved(lambda saved: None):
            saved = x * 2
            product = saved * saved
            native(platform).change_in_place(saved)
        return platform.ops.sum(product)

    try:
        gradient(platform, loss, x)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        raise Violation("autograd.saved-checked", "backward used the changed values")


@verifies("autograd.recompute-invisible")
@on_one_rank
def test_a_native_recompute_counts_as_swapping(platform, device):
    """Or our own hooks would go on top of it, and turn it off."""
    x, seen = leaf(platform, VALUES, device), []

    def forward(self, x):
        seen.append(platform.autograd.is_swapping())
        return x * x

    layer = module_of(platform, forward)
    _, (grad,) = platform.autograd.value_and_grad(lambda: platform.ops.sum(native(platform).recomputed(layer)(x)), [x])
    assert_equal(platform, grad, 2 * VALUES, "autograd.recompute-invisible", 1e-6)
    if seen != [True, True]:
        raise Violation("autograd.recompute-invisible", f"is_swapping gave {seen} in the two passes")


@on_one_rank
def test_a_failed_call_leaves_no_trace(platform, device):
    with hp.init_empty_weights():
        norm = native(platform).norm(4)
    x = leaf(platform, np.arange(8, dtype=np.float32).reshape(2, 4), device)
    was_recording = platform.autograd.is_recording()
    hp.materialize(norm, device=device)
    with pytest.raises(ZeroDivisionError):
        platform.autograd.value_and_grad(lambda: [norm(x), 1 / 0], [x])
    assert platform.autograd.is_recording() == was_recording
    _, (grad,) = platform.autograd.value_and_grad(lambda: platform.ops.sum(norm(x)), [x])
    assert np.allclose(platform.memory.to_numpy(grad), 0, atol=1e-5)


class Product(SavingNode):
    """Gives a * b and a + b. It saves twice its inputs, so that a recorded forward would show."""

    def forward(self, a, b):
        self.saved = a * 2, b * 2
        return a * b, a + b

    def backward(self, of_product, of_sum):
        self.asked = list(self.needed)
        return [of_product * other + of_sum if need else None for other, need in zip(self.saved[::-1], self.needed)]


@covers("autograd.apply")
@verifies("autograd.complete")
@on_one_rank
def test_a_saving_node_gets_back_what_it_saved_and_is_told_what_is_needed(platform, device):
    autograd, node, seen = platform.autograd, Product(), []
    a, b = leaf(platform, VALUES, device), platform.memory.from_numpy(VALUES + 1, device)

    def loss():
        with autograd.swap_saved(lambda tensor: seen.append(platform.memory.to_numpy(tensor))):
            product, _ = autograd.apply(node, [a, b])  # the gradient of the unused output must be zeros
        require(not node.saved, "autograd.complete", "the node was not recorded, and still holds what it saved")
        return platform.ops.sum(product + a)

    _, (grad,) = autograd.value_and_grad(loss, [a])
    assert_equal(platform, grad, 2 * (VALUES + 1) + 1, "autograd.complete", 1e-6)
    assert node.asked == [True, False] and not node.saved
    np.testing.assert_allclose(seen, [2 * VALUES, 2 * (VALUES + 1)], 1e-6)


@covers("autograd.stand_in")
@on_one_rank
def test_a_stand_in_shares_memory_but_no_history(platform, device):
    autograd, memory, x = platform.autograd, platform.memory, leaf(platform, VALUES, device)

    def loss():
        hidden = x * 2
        for wanted in (False, True):
            stand_in = autograd.stand_in(hidden, wanted)
            assert autograd.requires_grad(stand_in) == wanted and autograd.requires_grad(hidden)
            assert memory.storage_key(stand_in) == memory.storage_key(hidden)
        return platform.ops.sum(stand_in * x)

    np.testing.assert_allclose(gradient(platform, loss, x), 2 * VALUES, 1e-6)


@covers("autograd.before_backward")
@on_one_rank
def test_a_callback_runs_just_before_the_op_that_made_a_tensor(platform, device):
    autograd, x, log = platform.autograd, leaf(platform, VALUES, device), []
    first, second = Scaling(platform, log), Scaling(platform, log)

    def loss():
        hidden = autograd.apply(first, [x])[0]
        autograd.before_backward(hidden, lambda: log.append("between"))
        autograd.before_backward(x, lambda: log.append("no op made a leaf"))
        return platform.ops.sum(autograd.apply(second, [hidden])[0])

    assert (gradient(platform, loss, x) == 49).all()
    assert log == [second, "between", first]


@covers("autograd.autocast_state")
@verifies("autograd.recompute-invisible")
@on_one_rank
def test_a_replay_is_recorded_in_the_precision_of_its_forward(platform, device):
    x, weight, passes = leaf(platform, VALUES, device), leaf(platform, VALUES + 1, device), []

    def forward(self, x):
        y = platform.ops.linear(x, weight)
        passes.append((platform.memory.dtype_name(y), platform.autograd.is_recording()))
        return y * y

    layer = hp.checkpoint_wrapper(module_of(platform, forward))
    model = native(platform).in_mixed_precision(module_of(platform, lambda self, x: self.layer(x), layer=layer), device)
    _, (grad,) = platform.autograd.value_and_grad(lambda: platform.ops.sum(platform.ops.cast(model(x), "float32")), [x])
    require(passes == [("float16", True)] * 2, "autograd.recompute-invisible", f"the two passes saw {passes}")
    assert_equal(platform, grad, 2 * VALUES @ (VALUES + 1).T @ (VALUES + 1), "autograd.recompute-invisible", 2e-2)


@covers("autograd.untraced", "autograd.uncompiled")
@on_one_rank
def test_hidden_calls_give_their_results_out_of_the_compilers_sight(platform, device):
    autograd, tools, x = platform.autograd, compiler(platform), platform.memory.from_numpy(VALUES, device)
    for hide, is_profiled in ((autograd.untraced, False), (autograd.uncompiled, True)):
        compiling = []

        def inner(x, *, factor, compiling=compiling):
            compiling.append(tools.is_compiling())
            return x * factor

        def outer(x, hide=hide, inner=inner):
            return hide(inner, x, factor=3)

        np.testing.assert_allclose(platform.memory.to_numpy(tools.traced(outer)(x)), 3 * VALUES, 1e-6)
        assert compiling == [False]
        assert tools.ops_seen(outer, x) == (tools.ops_seen(lambda x: x * 3, x) if is_profiled else [])


@covers("autograd.compiled", "autograd.uncompilable")
@on_one_rank
def test_a_function_is_compiled_if_the_compiler_takes_gathered_weights(platform, device):
    tools, x = compiler(platform), platform.memory.from_numpy(VALUES, device)
    hidden = platform.autograd.uncompilable(lambda x: x * (5 if tools.is_compiling() else 1))
    np.testing.assert_allclose(platform.memory.to_numpy(hidden(x)), VALUES, 1e-6)
    compiled = platform.autograd.compiled(lambda x: hidden(x) * (3 if tools.is_compiling() else 2), "eager")
    assert (compiled is not None) == tools.takes_sharded_modules
    if compiled:
        np.testing.assert_allclose(platform.memory.to_numpy(compiled(x)), 3 * VALUES, 1e-6)
