"""The framework's own tools on sharded modules. Where one needs no guard, these show that ours does no harm."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.core.guards import as_full_tensors
from tests.native import compiler, native

from .support import (
    Violation,
    assert_equal,
    covers,
    leaf,
    module_of,
    noise,
    on_one_rank,
    on_two_ranks,
    require,
    verifies,
)
from .test_sharding import sharded

CONTRACT = "leaf.guarded"
WEIGHT = noise(0, shape=(5, 3))  # its rows do not divide among the ranks


def inputs(rank):
    return noise(1, rank, shape=WEIGHT.shape)


def mean_input():
    return np.mean([inputs(rank) for rank in range(hp.get_world_size())], 0)


def product(platform, device, values=WEIGHT):
    """The gradient of its weight is its input."""
    return module_of(platform, lambda self, x: platform.ops.sum(self.weight * x), weight=leaf(platform, values, device))


def backward(platform, device, model, parameters):
    x = platform.memory.from_numpy(inputs(hp.get_rank()), device)
    return native(platform).backward(lambda: model(x), parameters)


@covers("guards.guard_module")
@verifies(CONTRACT)
@on_two_ranks
def test_a_state_dict_gives_and_takes_wholes(platform, device):
    model = sharded(device, product(platform, device), ())
    assert_equal(platform, hp.full_tensor(model.state_dict()["weight"]), WEIGHT, CONTRACT)
    model.load_state_dict({"weight": platform.memory.from_numpy(WEIGHT + 1, device)})
    assert_equal(platform, hp.full_tensor(model.weight), WEIGHT + 1, CONTRACT)


@covers("guards.install", "guards.act_whole")
@verifies(CONTRACT)
@on_two_ranks
def test_an_initializer_sees_and_writes_the_whole(platform, device):
    model = sharded(device, product(platform, device), ())
    with as_full_tensors(model):
        require(tuple(model.weight.shape) == WEIGHT.shape, CONTRACT, f"it saw the shape {model.weight.shape}")
        assert platform.guards.act_whole(model.weight, True) and platform.memory.shape_of(model.weight) == (3, 3)
        native(platform).initialize(model.weight, platform.memory.from_numpy(WEIGHT + 1, device))
    assert tuple(model.weight.shape) == (3, 3) and not platform.guards.act_whole(model.weight, False)
    assert_equal(platform, hp.full_tensor(model.weight), WEIGHT + 1, CONTRACT)


@covers("guards.install")
@on_two_ranks
def test_an_optimizer_that_needs_whole_weights_refuses_shards(platform, device):
    model, x = sharded(device, product(platform, device), ()), platform.memory.from_numpy(WEIGHT, device)
    with pytest.raises(TypeError, match="would see only this rank's shard"):
        native(platform).trainer([model.weight], native(platform).whole_weight_optimizer)(lambda: model(x))


@covers("guards.refresh")
@verifies(CONTRACT)
@on_two_ranks
def test_a_recompute_chosen_before_sharding_trains_the_shards(platform, device):
    inner = product(platform, device)
    native(platform).recompute_from_now_on(inner)
    model = module_of(platform, lambda self, x: self.inner(x), inner=inner)
    sharded(device, model, ("inner",))
    (grad,) = backward(platform, device, model, [inner.weight])
    assert_equal(platform, hp.full_tensor(grad, like=inner.weight), mean_input(), CONTRACT, 1e-5)


@covers("guards.take_gradient_hooks")
@verifies(CONTRACT)
@on_two_ranks
def test_a_hook_from_before_sharding_runs_once_on_the_whole_gradient(platform, device):
    model, shapes = product(platform, device), []
    model.weight.register_hook(lambda grad: shapes.append(tuple(grad.shape)) or grad * 3)
    (grad,) = backward(platform, device, sharded(device, model, ()), [model.weight])
    require(shapes == [WEIGHT.shape], CONTRACT, f"the hook saw {shapes}")
    assert_equal(platform, hp.full_tensor(grad, like=model.weight), 3 * mean_input(), CONTRACT, 1e-5)


@covers("guards.watch_gradient")
@on_one_rank
def test_a_watcher_sees_the_sum_of_the_gradients_and_may_replace_it(platform, device):
    weight = leaf(platform, WEIGHT, device)
    platform.guards.watch_gradient(weight, lambda grad: grad * grad)
    (grad,) = native(platform).backward(lambda: platform.ops.sum(weight * 2) + platform.ops.sum(weight * 3), [weight])
    assert_equal(platform, grad, np.full_like(WEIGHT, 25), CONTRACT, 1e-6)


def require_refusal(symptom, call):
    try:
        call()
    except RuntimeError as error:
        assert symptom in str(error)
    else:
        raise Violation(CONTRACT, f"nothing said that it {symptom}")


@covers("guards.watch_gradient")
@verifies(CONTRACT)
@on_two_ranks
def test_a_shard_that_is_used_as_the_whole_raises(platform, device):
    model = sharded(device, product(platform, device), ())

    def penalised(x):
        return model(x) + platform.ops.sum(model.weight * model.weight)

    require_refusal("was used outside", lambda: backward(platform, device, penalised, [model.weight]))


@covers("modules.reshaped_parameter")
@verifies(CONTRACT)
@on_one_rank
def test_a_parameter_from_before_sharding_is_the_shard_or_cannot_be_trained(platform, device):
    model = product(platform, device)
    old = model.weight
    if sharded(device, model, ()).weight is old:
        assert_equal(platform, backward(platform, device, model, [old])[0], inputs(0), CONTRACT, 1e-6)
    else:
        require_refusal("was replaced", lambda: backward(platform, device, model, [old]))


@covers("guards.mark_gradients")
@verifies(CONTRACT)
@on_two_ranks
def test_the_norm_of_the_gradients_covers_all_ranks(platform, device):
    model = sharded(device, product(platform, device), ())
    norm = native(platform).gradient_norm([model.weight], backward(platform, device, model, [model.weight]))
    assert_equal(platform, norm, np.linalg.norm(mean_input()), CONTRACT, 1e-5)


@covers("guards.mark_gradients")
@verifies(CONTRACT)
@on_two_ranks
def test_so_does_that_of_gradients_which_no_backward_has_made(platform, device):
    weight = sharded(device, product(platform, device, noise(0, shape=(6, 7))), ()).weight
    grad = platform.memory.from_numpy(np.full((3, 7), 1 + hp.get_rank(), np.float32), device)
    platform.modules.set_grad(weight, grad)
    platform.guards.mark_gradients([weight])
    assert_equal(platform, native(platform).gradient_norm([weight], [grad]), np.sqrt(21 * 5), CONTRACT, 1e-5)


@covers("guards.install", "guards.intercept", "guards.unguarded")
@verifies(CONTRACT)
@on_two_ranks
def test_an_operation_on_a_shard_is_one_on_the_whole(platform, device):
    weight, own = sharded(device, product(platform, device), ()).weight, np.split(WEIGHT, [3])[hp.get_rank()]
    with platform.autograd.no_grad():
        with platform.guards.unguarded():
            assert_equal(platform, weight.sum(), own.sum(), CONTRACT, 1e-5)
        assert_equal(platform, weight.sum(), WEIGHT.sum(), CONTRACT, 1e-5)
        platform.guards.intercept(weight, False)
        assert_equal(platform, weight.sum(), own.sum(), CONTRACT, 1e-5)


@covers("guards.begin_main_grad")
@on_two_ranks
def test_a_main_grad_keeps_what_float16_would_round_away(platform, device):
    model, mesh = product(platform, device, np.zeros(5, np.float16)), hp.init_device_mesh(device, (2,))
    hp.fully_shard(model, mesh=mesh, mp_policy=hp.MixedPrecisionPolicy(apply_grad_on_fp32_main_grad=True))
    for value in (2048, 1, 1, 1):
        x = platform.memory.from_numpy(np.full(5, value, np.float16), device)
        native(platform).backward(lambda x=x: model(x), [model.weight])
    assert platform.memory.dtype_name(model.weight.main_grad) == "float32"
    assert_equal(platform, hp.full_tensor(model.weight.main_grad, like=model.weight), np.full(5, 2051), CONTRACT, 1e-6)


@covers("guards.is_compiled_whole")
@on_one_rank
def test_a_module_that_is_compiled_whole_is_not_sharded(platform, device):
    assert not platform.guards.is_compiled_whole(native(platform).linear(2, 2))
    with pytest.raises(ValueError, match="is compiled by jit"):
        sharded(device, module_of(platform, None, inner=compiler(platform).compiled_linear()), ())


@covers("guards.guard_entry")
@verifies(CONTRACT)
@pytest.mark.ranks(1, fresh=True)  # a compiler that has failed keeps state
def test_a_compiler_takes_a_sharded_module_as_it_is_or_refuses_it(platform, device):
    tools, x = compiler(platform), platform.memory.from_numpy(inputs(0), device)
    compiled = tools.compiled(sharded(device, product(platform, device), ()))
    if tools.takes_sharded_modules:
        assert_equal(platform, compiled(x), (WEIGHT * inputs(0)).sum(), CONTRACT, 1e-5)
    else:
        require_refusal("cannot be compiled", lambda: compiled(x))
