"""Building a model on meta, and initialising one that is already sharded."""

import numpy as np
import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *


def tied():
    model = stack()
    model.b.down.bias = model.a.down.bias
    return model


def sharded(model):
    for module in (model.a, model.b, model):
        hp.fully_shard(module)
    return model


def paired(plain, model):
    twins = Twins(units=(), root=False)
    twins.plain, twins.sharded = plain, model
    return twins


@pytest.mark.ranks(1, 3, links=LINKS)
def test_materialize_with_values_by_name():
    plain = seeded(tied())
    with hp.init_empty_weights():
        model = sharded(tied())
    with pytest.raises(RuntimeError, match=r"still on meta.*materialize"):
        model(batch(0))
    hp.materialize(model, init=lambda name, shape: values(parameters_of(plain)[name]).astype(np.float32))
    assert model.b.down.bias is model.a.down.bias
    if not is_torch():
        model.update_parameters_name("net.")
    paired(plain, model).train()


@pytest.mark.ranks(1, 3, links=("default", "stand-in"))
def test_materialize_runs_the_modules_own_initializers_on_whole_shapes():
    with hp.init_empty_weights():
        model = hp.fully_shard(linear(400, 30))
    weight = values(hp.full_tensor(hp.materialize(model).weight))
    assert len(np.unique(weight[:, 0])) == 30
    assert 0.045 < np.abs(weight).max() <= 400**-0.5


@pytest.mark.ranks(2)
def test_loading_into_a_model_on_meta():
    plain = seeded(stack())
    with hp.init_empty_weights():
        model = sharded(stack())
    hp.load_full_state_dict(model, hp.full_state_dict(plain))
    if not is_torch():
        model.update_parameters_name("net.")
    paired(plain, model).train()


def reset_each(model):
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()


def draw_bare(model):
    for p in model.parameters():
        p.data.normal_(std=p.shape[0] ** -0.5)


def draw_by_apply(model):
    import torch

    def draw(module):
        if isinstance(module, torch.nn.Linear):
            torch.nn.init.orthogonal_(module.weight)
            module.weight.data[-1].zero_()
            torch.nn.init.uniform_(module.bias)

    model.apply(draw)


@pytest.mark.ranks(1, 3, backends=("torch",), links=("default", "stand-in"))
@pytest.mark.parametrize("initialise", [reset_each, draw_bare, draw_by_apply])
def test_to_empty_then_any_initialisation_gives_the_weights_of_one_process(initialise):
    import torch

    with torch.device("meta"):
        model = sharded(tied())
    owned, plain = list(model.parameters()), tied()
    model.to_empty(device="cpu")
    for each, seed in ((plain, 0), (model, hp.get_rank())):
        torch.manual_seed(seed)
        initialise(each)
    assert all(old is new for old, new in zip(owned, model.parameters(), strict=True))
    twins = paired(plain, model)
    twins.check_weights()
    twins.train()


@pytest.mark.ranks(3, backends=("torch",))
@pytest.mark.parametrize("initialise", [reset_each, draw_by_apply])
def test_initialising_again_after_training(initialise):
    twins = Twins().train(steps=1)
    for model in (twins.plain, twins.sharded):
        framework().manual_seed(0)
        initialise(model)
    twins.train()


@pytest.mark.ranks(2, backends=("torch",))
def test_what_nothing_initialises_is_named():
    torch = framework()
    with hp.init_empty_weights():
        model = hp.fully_shard(net(lambda self, x: x, layer=linear(), gain=torch.nn.Parameter(torch.empty(3))))
    with pytest.raises(RuntimeError, match="Nothing initialised 'gain'"):
        hp.materialize(model)


@pytest.mark.ranks(2)
def test_init_of_the_wrong_shape_is_named():
    with hp.init_empty_weights():
        model = hp.fully_shard(linear())
    with pytest.raises(ValueError, match=r"shape \(4, 4\) for 'weight', not \(2,\)"):
        hp.materialize(model, init=lambda name, shape: np.zeros(2, np.float32))
