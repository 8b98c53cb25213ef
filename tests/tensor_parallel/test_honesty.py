"""Without fully_shard too, a rank's part never passes for the whole, and a gap in a plan does not stay silent."""

import copy
import pickle

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, Shard
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import assert_near, assert_trains_alike, parameters, randomize, sgd_step, to_numpy
from tests.tensor_parallel.test_styles import draw, line, network, plans


def assert_same_weights(model, reference):
    for name, parameter in parameters(reference).items():
        assert_near(to_numpy(hp.full_tensor(parameters(model)[name])), to_numpy(parameter), name)


@pytest.mark.ranks(1, 3)
def test_a_state_dict_holds_dtensors_and_takes_them_or_whole_values(device):
    model = hp.parallelize_module(network(device), line(device), plans()["plain"])
    twin, other = copy.deepcopy(model), randomize(network(device), 1)
    with pytest.raises(TypeError, match="full_state_dict"):
        pickle.dumps(model.state_dict()["mlp.up.weight"])
    twin.load_state_dict(other.state_dict())
    assert_same_weights(twin, other)
    assert_same_weights(model, network(device))
    model.load_state_dict(twin.state_dict())
    assert_same_weights(model, other)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("sharded", [False, True])
def test_clipping_counts_each_value_once_in_any_mix_of_layouts(platform, device, sharded):
    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    reference, model = network(device), hp.parallelize_module(network(device), mesh["tp"], plans()["sequence"])
    if sharded:
        hp.fully_shard(model.mlp, mesh=mesh["dp"])
    x, leaves = draw(device, 0, 2, 5, 5), list(parameters(model).values())
    _, expected = sgd_step(reference, lambda: (reference(x) ** 2).mean(), 0)
    norm = np.sqrt(sum(np.square(grad).sum() for grad in expected.values()))
    _, grads = platform.autograd.value_and_grad(lambda: (model(x) ** 2).mean(), leaves)
    assert_near(float(hp.clip_grad_norm_(leaves, 0.01, grads=grads)), norm, "the norm")
    for (name, parameter), grad in zip(parameters(model).items(), grads):
        assert_near(to_numpy(hp.full_grad(parameter, grad)), expected[name] * 0.01 / norm, name)


@pytest.mark.ranks(3, backends=("torch",))
def test_torch_s_own_clipping_and_initialisers_see_whole_parameters(device):
    import torch

    def initialised(model):
        torch.manual_seed(0)
        for parameter in model.to_empty(device=device).parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        model.mlp.down.reset_parameters()
        return model

    reference = initialised(network(device))
    model = initialised(hp.parallelize_module(network(device), line(device), plans()["sequence"]))
    for net in (reference, model):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(3):
            net(draw(device, step, 2, 5, 5)).square().mean().backward()
            assert torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1) > 0.1
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)
    assert len(model.mlp.up.weight._backward_hooks) == 1  # and not one more at each step


@pytest.mark.ranks(2)
def test_a_norm_that_the_plan_forgot_is_named(device):
    def build():
        def forward(self, x):
            return self.down(self.norm(self.up(x).reshape((4, -1, 3))).reshape((4, -1)))

        layers = {"up": native.linear(5, 6), "norm": native.layer_norm(3), "down": native.linear(6, 5)}
        return native.placed(randomize(native.module(forward, **layers)), device)

    def train(plan):
        nets = build(), hp.parallelize_module(build(), line(device), plan)
        return nets, [lambda step, net=net: (net(draw(device, step, 4, 5)) ** 2).mean() for net in nets]

    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    (_, model), (_, loss) = train(plan)
    sgd_step(model, lambda: loss(0), 0.01)
    with pytest.raises(hp.RankDivergenceError, match=r"'norm\.\w+' should be the same .* SequenceParallel"):
        loss(1)
    nets, losses = train(plan | {"norm": SequenceParallel()})
    assert_trains_alike(*nets, *losses)


@pytest.mark.ranks(2)
def test_ranks_that_read_different_samples_are_told(device):
    plan = {"mlp.[gu]*": ColwiseParallel(), "mlp.down": RowwiseParallel(input_layouts=Shard(-1))}
    model = hp.parallelize_module(network(device), line(device), plan)
    x = draw(device, hp.get_rank(), 2, 5, 5)
    sgd_step(model, lambda: (model(x) ** 2).mean(), 0.01)
    with pytest.raises(hp.RankDivergenceError, match="Give them the same samples"):
        model(x)


@pytest.mark.ranks(2, backends=("torch",))
def test_torch_s_encoder_does_not_go_round_its_split_layers(device):
    import torch

    def build():
        layer = torch.nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
        return randomize(torch.nn.TransformerEncoder(layer, 2)).to(device).eval()

    plan = {"**.linear1": ColwiseParallel(), "**.linear2": RowwiseParallel()}
    model, x = hp.parallelize_module(build(), line(device), plan), draw(device, 0, 2, 5, 6)
    for padding in (None, torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)):
        expected = build()(x, src_key_padding_mask=padding)
        with torch.no_grad():
            assert_near(to_numpy(model(x, src_key_padding_mask=padding)), to_numpy(expected), "the output")
    with pytest.raises(TypeError, match="never calls it"):
        hp.parallelize_module(build(), line(device), {"**.out_proj": RowwiseParallel()})
