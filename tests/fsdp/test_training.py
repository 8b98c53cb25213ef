"""The plain path: every gradient equals that of one process."""

import gc
import weakref

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world
from tests.fsdp.twins import *


@pytest.mark.ranks(1, 2, 3, links=ALL_LINKS)
@pytest.mark.parametrize("reshard", [True, False])
def test_training_matches_one_process(reshard):
    Twins(reshard_after_forward=reshard).train()


@pytest.mark.ranks(1, 3, backends=("mindspore",))  # on torch, every test steps a native optimizer
def test_with_a_native_optimizer():
    twins = Twins()
    ours, theirs = (framework().nn.Momentum(m.trainable_params(), 0.05, 0.9) for m in (twins.sharded, twins.plain))
    for _ in range(3):
        _, grads = gradients(twins.sharded, lambda model: energy(model(batch(hp.get_rank()))))
        expected = twins.expected(lambda model, rank: energy(model(batch(rank))))
        twins.check(grads, expected)
        ours(tuple(grads.values()))
        theirs(tuple(expected.values()))
    twins.check_weights()


@pytest.mark.ranks(1, 3, links=LINKS)
def test_scalars_and_parameters_with_fewer_rows_than_ranks():
    def forward(self, x):
        return self.inner(x * self.gain) * self.row + self.pair[1]

    def build():
        return net(forward, gain=parameter(), row=parameter(1, 4), pair=parameter(2), inner=linear())

    Twins(build, ["inner"]).train()


@pytest.mark.ranks(2, backends=("torch",))  # MindSpore cannot make one
def test_a_parameter_with_no_elements():
    def build():
        return net(lambda self, x: self.a(x) + self.none.sum(), none=parameter(0, 3), a=linear())

    Twins(build, []).train()


@pytest.mark.ranks(2, links=LINKS)
@pytest.mark.parametrize(
    ("units", "root"),
    [
        ([], True),
        (["a", "b", "head"], False),
        (["a.up", "a", "b"], True),
        ([("a", "b")], True),
        ([("b", "head")], True),
    ],
)
def test_any_wrapping(units, root):
    Twins(units=units, root=root).train()


@pytest.mark.ranks(4, links=("default", "stand-in"))
@pytest.mark.parametrize("shape", [(2, 2), (4, 1), (1, 4)])
def test_hybrid_sharding_starts_from_rank_zero(shape):
    mesh = hp.init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    Twins(mesh=mesh, seed=hp.get_rank()).train()


@pytest.mark.ranks(1, 2, links=LINKS)
def test_frozen_weights_and_unfreezing():
    twins = Twins()
    for frozen in (["a"], ["b.up", "head"], ["b"], []):
        for model in (twins.plain, twins.sharded):
            for name, p in parameters_of(model).items():
                hp.get_platform().modules.set_requires_grad(p, not name.startswith(tuple(frozen)))
        twins.train(steps=1)


@pytest.mark.ranks(1, 2, links=LINKS)
@pytest.mark.parametrize("units", [[], ["embed"], ["head"], ["embed", "head"], ["head", "embed", "a"]])
def test_ties_across_units(units):
    def build():
        model = net(lambda self, x: self.head(self.a(self.embed(x))), embed=linear(), a=block(), head=linear())
        model.head.weight = model.embed.weight
        return model

    twins = Twins(build, units).train()
    assert twins.sharded.head.weight is twins.sharded.embed.weight


@pytest.mark.ranks(2, links=LINKS)
def test_a_parent_reads_the_weight_of_an_inner_unit():
    def forward(self, x):
        return self.b(self.a(x)) @ self.a.down.weight + self.a.up.bias

    Twins(lambda: net(forward, a=block(), b=block())).train()


@pytest.mark.ranks(2, links=("default", "gloo"))
def test_shards_are_stable_leaves_and_forward_sees_plain_whole_weights(platform):
    seen = []
    twins = Twins(lambda: stack(lambda self, x: seen.append(self.head.weight) or self.head(self.b(self.a(x)))))
    before = list(parameters_of(twins.sharded).values())
    twins.train()
    assert all(old is new for old, new in zip(before, parameters_of(twins.sharded).values()))
    assert tuple(twins.sharded.a.up.weight.shape) == (3, 4)
    assert type(seen[0]) is framework().Tensor
    assert tuple(seen[0].shape) == (1, 4)
    assert isinstance(twins.sharded.a, hp.FSDPModule)


@pytest.mark.ranks(2, links=("gloo",))
@pytest.mark.parametrize("reshard", [True, False])
def test_resharding_frees_the_weights_and_gathers_them_again(platform, reshard):
    twins, buffers = Twins(reshard_after_forward=reshard), []
    host_tensor, alive = platform.memory.host_tensor, []

    def loss_of(model):
        platform.memory.host_tensor = lambda array: buffers.append(weakref.ref(array)) or host_tensor(array)
        try:
            loss = energy(model(batch(0)))
        finally:
            del platform.memory.host_tensor
        float(platform.memory.alias(loss))
        alive.extend(buffer().shape for buffer in buffers if buffer() is not None)
        return loss

    sent = current_world().bytes_sent
    gc.disable()
    try:
        before = sent.total()
        gradients(twins.sharded, loss_of)
    finally:
        gc.enable()
    assert ((7, 4) in alive) != reshard
    assert all(buffer() is None for buffer in buffers if buffer() is None or buffer().shape == (7, 4))
    blocks, root, flags = (12 + 3 + 10 + 2) + (16 + 4 + 14 + 2), 4 + 1, 4 + 4 + 2
    assert sent.total() - before == 4 * ((2 + reshard) * blocks + 2 * root + flags)


@pytest.mark.ranks(1, 3, links=("default", "stand-in"))
@pytest.mark.parametrize("order", [1.0, 2.0, np.inf])
def test_clipping_matches_one_process(order):
    twins = Twins()
    for step in range(3):
        expected = twins.expected(lambda model, rank, step=step: energy(model(batch(rank, step))))
        _, grads = gradients(twins.sharded, lambda model, step=step: energy(model(batch(hp.get_rank(), step))))
        shards = list(parameters_of(twins.sharded).values())
        given = {} if is_torch() else {"grads": list(grads.values())}
        norm = np.linalg.norm(np.concatenate([values(grad).ravel() for grad in expected.values()]), order)
        assert hp.all_finite(shards, **given)
        close(hp.clip_grad_norm_(shards, 0.01, order, **given), np.array(norm))
        twins.update(grads, {name: grad * float(0.01 / (norm + 1e-6)) for name, grad in expected.items()})


@pytest.mark.ranks(3)
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_one_ranks_overflow_is_seen_by_all(platform, bad):
    twins = Twins()
    _, grads = gradients(twins.sharded, lambda model: energy(model(batch(0))))
    shards = list(parameters_of(twins.sharded).values())
    if hp.get_rank() == 2:
        platform.memory.write(grads["head.weight"], tensor([bad]))  # padding, there
    assert hp.all_finite(shards, grads=list(grads.values()))
    if hp.get_rank() == 1:
        platform.memory.write(grads["a.up.bias"], tensor([bad]))
    assert not hp.all_finite(shards, grads=list(grads.values()))
    with pytest.raises(RuntimeError, match="cannot be clipped"):
        hp.clip_grad_norm_(shards, 1.0, error_if_nonfinite=True, grads=list(grads.values()))


@pytest.mark.ranks(2)
def test_bad_arguments_are_named():
    twins = Twins()
    shards = list(parameters_of(twins.sharded).values())
    with pytest.raises(ValueError, match="twice"):
        hp.fully_shard(twins.sharded.a)
    with pytest.raises(ValueError, match="inner modules first"):
        hp.fully_shard(twins.sharded.head)
    with pytest.raises(ValueError, match="1-D mesh, or a 2-D one"):
        hp.fully_shard(block(), mesh=hp.init_device_mesh("cpu", (1, 1, 2)))
    with pytest.raises(TypeError, match="mesh must come from"):
        hp.fully_shard(block(), mesh=2)
    with pytest.raises(TypeError, match="not str"):
        hp.fully_shard("model")
    with pytest.raises(ValueError, match="param_dtype must be one of"):
        hp.fully_shard(block(), mp_policy=hp.MixedPrecisionPolicy("int32"))
    with pytest.raises(TypeError, match="ignored_params holds parameters"):
        hp.fully_shard(block(), ignored_params=["up.weight"])
    with pytest.raises(ValueError, match="1 gradients for 10 parameters"):
        hp.clip_grad_norm_(shards, 1.0, grads=[tensor([1])])
    with pytest.raises(ValueError, match="in the order of the parameters"):
        hp.all_finite(shards, grads=[tensor([1])] * 10)
    if not is_torch():
        with pytest.raises(TypeError, match="as grads="):
            hp.clip_grad_norm_(shards, 1.0)


@pytest.mark.ranks(2)
def test_replicas_agree_after_one_rank_has_sharded_a_model_alone(platform):
    from hyper_parallel import DeviceMesh, fully_shard, get_rank, init_device_mesh
    from hyper_parallel.nn import Linear

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp_replicate", "dp_shard"))
    if get_rank() == 0:
        fully_shard(Linear(2, 2), mesh=DeviceMesh("cpu", [0], mesh_dim_names=("dp_shard",)))
    model = fully_shard(Linear(2, 2), mesh=mesh)
    inputs = platform.memory.from_numpy(np.full((1, 2), get_rank(), np.float32), "cpu")
    _, (grad,) = platform.autograd.value_and_grad(lambda: model(inputs).sum(), [model.weight])
    np.testing.assert_allclose(platform.memory.to_numpy(grad), 0.5)


@pytest.mark.ranks(1, 2)
def test_a_parent_s_initializer_spares_the_weights_that_have_values(platform):
    from hyper_parallel.nn import Layer, Linear

    class Parent(Layer):
        def __init__(self):
            super().__init__()
            self.loaded = Linear(2, 2)
            self.register_buffer("blank", platform.memory.zeros((2,), "float32", "meta"))

        def reset_parameters(self):
            platform.memory.write(self.blank, platform.memory.zeros((2,), "float32", "cpu"))
            platform.memory.write(self.loaded.weight, platform.memory.zeros((2,), "float32", "cpu"))

    model = Parent()
    expected = platform.memory.to_numpy(model.loaded.weight).copy()
    hp.materialize(model, device="cpu")
    np.testing.assert_array_equal(platform.memory.to_numpy(model.loaded.weight), expected)
