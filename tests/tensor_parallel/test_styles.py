"""The styles on the frameworks' own layers."""

import contextlib
import copy

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import (
    ColwiseParallel,
    ParallelDropout,
    Partial,
    PrepareModuleInput,
    PrepareModuleOutput,
    Replicate,
    RowwiseParallel,
    SequenceParallel,
    Shard,
)
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.tensor_parallel.parallelize import matches_key
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import (
    assert_near,
    assert_replicas_are_bit_equal,
    assert_trains_alike,
    parameters,
    randomize,
    to_numpy,
)


def line(device, name="tp"):
    return hp.init_device_mesh(device, (hp.get_world_size(),), mesh_dim_names=(name,))


def draw(device, seed, *shape):
    return hp.get_platform().memory.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32), device)


def gated(device, size=6, inner=7):
    def forward(self, x):
        return self.down(hp.get_platform().ops.sigmoid(self.gate(x)) * self.up(x))

    layers = {"gate": native.linear(size, inner), "up": native.linear(size, inner), "down": native.linear(inner, size)}
    return native.placed(randomize(native.module(forward, **layers)), device)


def network(device):
    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.mlp(self.norm(x)))

    layers = {"first": native.linear(5, 6), "norm": native.layer_norm(6), "last": native.linear(6, 4)}
    return native.placed(randomize(native.module(forward, mlp=gated(device), **layers)), device)


def plans():
    inner = {"mlp.gate": ColwiseParallel(), "mlp.up": ColwiseParallel(), "mlp.down": RowwiseParallel()}
    sequence = {
        "first": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "last": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    gathering = ColwiseParallel(input_layouts=Shard(1))
    return {
        "plain": inner,
        "sequence": {
            **sequence,
            **{"mlp.gate": gathering, "mlp.up": gathering, "mlp.down": RowwiseParallel(output_layouts=Shard(1))},
        },
        "prepared": {
            **sequence,
            **inner,
            "norm": SequenceParallel(use_local_output=False),
            "mlp.down": RowwiseParallel(output_layouts=Partial()),
            "mlp": [
                PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
                PrepareModuleOutput(output_layouts=Partial(), desired_output_layouts=Shard(1)),
            ],
        },
        "features": {
            "first": ColwiseParallel(output_layouts=Replicate()),
            "mlp.[gu]*": ColwiseParallel(output_layouts=Shard(1)),
            "**.down": [
                RowwiseParallel(input_layouts=Shard(1), output_layouts=Shard(-1), use_local_output=False),
                PrepareModuleOutput(output_layouts=Shard(-1), desired_output_layouts=Replicate()),
            ],
        },
    }


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", ["plain", "sequence", "prepared", "features"])
def test_a_plan_trains_as_one_process_does(device, name):
    reference, model = network(device), hp.parallelize_module(network(device), line(device), plans()[name])

    def loss(net):
        # The sequence has another length at each step, and at last one token a rank.
        return lambda step: (net(draw(device, step, 2, (7, 4, 3)[step], 5)) ** 2).mean()

    assert_trains_alike(reference, model, loss(reference), loss(model))


@pytest.mark.ranks(3, backends=("torch",))
def test_backward_leaves_the_same_gradients_and_a_frozen_norm_none(device):
    reference, model = network(device), network(device)
    for net in (reference, model):
        net.norm.bias.requires_grad_(False)
    model = copy.deepcopy(hp.parallelize_module(model, line(device), plans()["sequence"]))
    for net in (reference, model):
        net(draw(device, 0, 2, 4, 5)).square().mean().backward()
    assert model.norm.bias.grad is None
    for name, parameter in parameters(model).items():
        if parameter.requires_grad:
            whole = hp.full_tensor(parameter.grad, like=parameter)
            assert_near(to_numpy(whole), to_numpy(parameters(reference)[name].grad), name)


@pytest.mark.ranks(2)
def test_projections_that_share_an_input_share_one_collective(platform, device):
    model = hp.parallelize_module(
        gated(device),
        line(device, "shared"),
        {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()},
    )
    x = platform.modules.new_parameter(draw(device, 0, 10, 6))
    for _ in range(2):
        before = current_world().bytes_sent["shared"]
        platform.autograd.value_and_grad(lambda: model(x).sum(), [x])
        assert current_world().bytes_sent["shared"] - before == 2 * (10 * 6 * 4)  # one each way


@pytest.mark.ranks(3)
def test_ranks_that_start_apart_take_one_rank_s_values_over_several_plans(device):
    mesh, model = line(device), randomize(network(device), hp.get_rank())
    hp.parallelize_module(model, mesh, {"first": ColwiseParallel(output_layouts=Replicate())}, src_data_rank=1)
    hp.parallelize_module(model.mlp, mesh, {"[gu]*": ColwiseParallel(), "down": RowwiseParallel()})
    assert_replicas_are_bit_equal(model)
    assert layout_of(model.mlp.down.bias).is_first_replica == (hp.get_rank() == 0)
    x = draw(device, 0, 2, 3, 5)
    assert_near(to_numpy(model(x)), to_numpy(randomize(network(device), 1)(x)), "the output")


class ScaleParallel(hp.ParallelStyle):
    """Each rank scales its own features."""

    def split(self, module, mesh):
        return {"scale": 0}

    def forward(self, module, mesh, call, x):
        own = hp.distribute_tensor(x, mesh, [Shard(-1)], src_data_rank=None).to_local()
        return hp.DTensor.from_local(call(own), mesh, [Shard(-1)]).full_tensor()

    def _apply(self, module, mesh):
        module.ranks = mesh.size()


@pytest.mark.ranks(1, 3)
def test_a_style_of_the_user_s_own(platform, device):
    def build():
        scale = platform.modules.new_parameter(draw(device, 0, 5))
        return native.module(lambda self, x: x * self.scale, scale=scale)

    reference, model = build(), hp.parallelize_module(build(), line(device), ScaleParallel())
    losses = [lambda step, net=net: (net(draw(device, step, 2, 5)) ** 2).mean() for net in (reference, model)]
    assert_trains_alike(reference, model, *losses)
    assert model.ranks == hp.get_world_size()


def dropped(device):
    """On new ranks: MindSpore's kernels cannot be seeded a second time."""

    def forward(self, x):
        return self.after(self.down(self.inside(self.up(x))))

    def build():
        drops = {"inside": native.dropout(0.4), "after": native.dropout(0.4)}
        return native.placed(
            randomize(native.module(forward, up=native.linear(5, 7), down=native.linear(7, 5), **drops)), device
        )

    mesh, x = line(device), draw(device, 0, 4, 8, 5)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel(output_layouts=Shard(1))}
    if mesh.size() > 1:
        with pytest.raises(RuntimeError, match="'inside' is not in the tensor-parallel plan"):
            hp.parallelize_module(build(), mesh, plan)(x)
    plan |= {"inside": ParallelDropout(input_layouts=Shard(-1)), "after": SequenceParallel()}
    plan[""] = PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate())
    native.seed(1 + hp.get_rank())
    return to_numpy((hp.parallelize_module(build(), mesh, plan) if mesh.size() > 1 else build())(x))


def test_native_dropout_does_not_depend_on_the_layout(pool, backend, device):
    outputs = []
    for size in (1, 3):
        with contextlib.closing(pool.fresh(backend, size, "default", device)) as ranks:
            outputs += ranks.run(dropped, device)
    assert 0.2 < (outputs[0] == 0).mean() < 0.6
    for output in outputs[1:]:
        assert_near(output, outputs[0], "the output")


@pytest.mark.ranks(2, backends=("mindspore",))
def test_the_activation_of_a_dense_cell_follows_the_sum(device):
    from mindspore import mint, nn

    def build():
        layers = nn.Dense(5, 7, activation="tanh"), nn.Dense(7, 6, activation="softmax"), mint.nn.Linear(6, 3)
        return randomize(nn.SequentialCell(*layers))

    plan = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": ColwiseParallel(output_layouts=Replicate())}
    reference, model = build(), hp.parallelize_module(build(), line(device), plan)
    losses = [lambda step, net=net: (net(draw(device, step, 4, 5)) ** 2).mean() for net in (reference, model)]
    assert_trains_alike(reference, model, *losses)
    with pytest.raises(ValueError, match="activation of '1' needs whole values"):
        hp.parallelize_module(build(), line(device), {"1": ColwiseParallel()})


@pytest.mark.ranks(2)
def test_a_bad_plan_is_refused_by_name_and_changes_nothing(platform, device):
    mesh, model = line(device), network(device)
    model.attention = native.module(None, q_proj=native.linear(4, 6), head_dim=2)
    model.narrow = native.linear(4, 1)
    name = platform.modules.forward_name
    model.scaled = native.linear(4, 4)
    model.scaled.__class__ = type("Scaled", (type(model.scaled),), {name: lambda self, x: x})
    good = {"mlp.gate": ColwiseParallel()}
    for error, message, plan in [
        (
            ValueError,
            "'mlp.dwon' matches no submodule of Net. Did you mean 'mlp.down'",
            {"mlp.dwon": RowwiseParallel()},
        ),
        (ValueError, "3 query heads of 'attention.q_proj' do not divide among 2", {"*.q_proj": ColwiseParallel()}),
        (ValueError, "3 query heads of 'first' do not divide", {"first": ColwiseParallel(heads=3)}),
        (ValueError, "'narrow', of shape .1, 4., is too small", {"narrow": ColwiseParallel()}),
        (TypeError, "'norm' is a LayerNorm", {"norm": ColwiseParallel()}),
        (TypeError, "'scaled' is a Scaled, whose forward", {"scaled": RowwiseParallel()}),
        (ValueError, "'mlp.gate' would be split twice", {"mlp.g*": RowwiseParallel()}),
        (TypeError, "maps names to", {"first": ColwiseParallel}),
    ]:
        with pytest.raises(error, match=message):
            hp.parallelize_module(model, mesh, good | plan)
    with pytest.raises(ValueError, match="takes a 1-D mesh"):
        hp.parallelize_module(model, hp.init_device_mesh(device, (1, 2)), good)
    assert not any(map(layout_of, parameters(model).values()))
    hp.parallelize_module(model, mesh, good)
    with pytest.raises(ValueError, match="would be split twice"):
        hp.parallelize_module(model, mesh, good)

    x = draw(device, 0, 2, 4, 5)
    for message, plan in [
        ("Make the layer before it ColwiseParallel", {"last": RowwiseParallel()}),
        (r"Pass input_layouts=Shard\(1\)", {**plans()["sequence"], **plans()["plain"]}),
    ]:
        with pytest.raises(ValueError, match=message):
            hp.parallelize_module(network(device), mesh, plan)(x)
    with pytest.raises(ValueError, match="has 1 elements, too few to cut among 2 ranks"):
        hp.parallelize_module(network(device), mesh, plans()["sequence"])(x[:, :1])


def test_keys_match_as_a_plain_recursion_says():
    def expected(key, name):
        if not key:
            return not name
        if key[0] == "**":
            return any(expected(key[1:], name[skip:]) for skip in range(len(name) + 1))
        return bool(name) and key[0] in ("*", name[0]) and expected(key[1:], name[1:])

    random = np.random.default_rng(0)
    for _ in range(2000):
        key, name = (random.choice(parts, random.integers(5)).tolist() for parts in (["a", "b", "*", "**"], ["a", "b"]))
        assert matches_key(".".join(key), ".".join(name)) == expected(key, name), (key, name)
