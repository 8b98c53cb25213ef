"""Weights that a mesh's ranks share stay equal, or are named: with no fully_shard, and when they come after a plan."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import parameters, randomize, sgd_step
from tests.tensor_parallel.test_styles import draw, line, network, plans

CONFIG = models.MoEConfig(vocab_size=19, hidden_size=8, intermediate_size=4, num_hidden_layers=1, num_experts=4)
PLANS = {"context": models.context_parallel_plan, "expert": models.expert_parallel_plan}


def planned(kind, mesh, seed=0):
    model = native.placed(models.MoE(CONFIG, seed=seed), mesh.device_type)
    return hp.parallelize_module(model, mesh, PLANS[kind](model))


def train(model, device, reduce=lambda parameter, grad: grad):
    platform, leaves = hp.get_platform(), list(parameters(model).values())
    ids = platform.memory.from_numpy(np.random.default_rng(hp.get_rank()).integers(19, size=(1, 4)), device)
    for _ in range(2):
        _, grads = platform.autograd.value_and_grad(lambda: platform.ops.cross_entropy(model(ids), ids), leaves)
        for leaf, grad in zip(leaves, grads):
            platform.memory.write(leaf, platform.memory.alias(leaf) - reduce(leaf, grad) * 0.01)
    hp.barrier()


@pytest.mark.ranks(2, links=("default", "simulated"))
@pytest.mark.parametrize("kind", PLANS)
def test_gradients_that_nobody_reduces_are_refused(platform, device, kind):
    mesh = hp.init_device_mesh(device, (1, 2), mesh_dim_names=("alone", kind))

    def sharded(*steps):
        model = planned(kind, mesh[kind])
        if kind == "expert":
            hp.fully_shard(model.model.layers[0].mlp.experts, mesh=mesh["alone"])
        for pick, name in steps:
            hp.fully_shard(pick(model), mesh=mesh[name])
        return model

    def headed(model):
        head = native.placed(randomize(native.linear(19, 19)), device)
        return native.module(lambda self, ids: self.head(self.body(ids)), body=model, head=head)

    for name, model in [
        ("model.embed_tokens.weight", sharded()),
        ("model.embed_tokens.weight", sharded((lambda net: net, "alone"))),
        ("lm_head.weight", sharded((lambda net: net.model, kind))),
        ("head.weight", headed(sharded((lambda net: net, kind)))),
    ]:
        with pytest.raises(hp.RankDivergenceError, match=f"'{name}' should be the same .* trained.* fully_shard"):
            train(model, device)
    with pytest.raises(hp.RankDivergenceError, match="from the start"):
        train(planned(kind, mesh[kind], seed=hp.get_rank()), device)

    model = planned(kind, mesh[kind])
    own = set(map(id, parameters(model.model.layers[0].mlp.experts).values())) if kind == "expert" else ()
    train(
        model,
        device,
        lambda p, grad: grad if id(p) in own else platform.differentiable_all_reduce(grad, mesh.get_group(1)),
    )


@pytest.mark.ranks(2)
def test_a_parameter_that_comes_after_a_tensor_parallel_plan_is_watched(device):
    def trained_with(attach, seed=0):
        model, x = hp.parallelize_module(network(device), line(device), plans()["sequence"]), draw(device, 0, 2, 4, 5)
        for step in range(7):
            if step == 4:
                attach(model, native.placed(randomize(native.linear(4, 4), seed), device))
            sgd_step(model, lambda: (model(x) ** 2).mean(), 0.1)

    def on_whole_tokens(model, head):
        model.last = native.module(lambda self, x: self.head(self.base(x)), base=model.last, head=head)

    def on_own_tokens(model, _):
        extra = native.placed(native.layer_norm(6), device)
        model.first = native.module(lambda self, x: self.extra(self.base(x)), base=model.first, extra=extra)

    trained_with(on_whole_tokens)
    with pytest.raises(hp.RankDivergenceError, match=r"'last\.head\.\w+' .* nothing gives the ranks equal values"):
        trained_with(on_whole_tokens, hp.get_rank())
    with pytest.raises(hp.RankDivergenceError, match=r"'first\.extra\.\w+' .* nothing sums its gradients"):
        trained_with(on_own_tokens)


@pytest.mark.ranks(2)
def test_a_parameter_that_the_user_has_cut_is_left_alone(platform, device):
    members = {"up": native.linear(5, 6), "down": native.linear(6, 5)}
    gain = platform.modules.new_parameter(draw(device, 0, 6))
    model = native.module(lambda self, x: self.down(self.up(x) * self.gain), gain=gain, **members)
    hp.parallelize_module(model, line(device), {"up": hp.ColwiseParallel(), "down": hp.RowwiseParallel()})
    model.gain = platform.modules.new_parameter(draw(device, hp.get_rank(), 3))
    losses = [sgd_step(model, lambda: (model(draw(device, 0, 4, 5)) ** 2).mean(), 0.05)[0] for _ in range(3)]
    assert losses[2] < losses[0]
