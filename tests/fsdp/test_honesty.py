"""The frameworks' own tools on plain shards: the answer of one process, or an error."""

import copy

import numpy as np
import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *

on_torch = pytest.mark.ranks(1, 3, backends=("torch",))


def both_backward(twins, scale=lambda loss: loss):
    twins.expected(lambda model, rank: energy(model(batch(rank))))
    return gradients(twins.sharded, lambda model: scale(energy(model(batch(hp.get_rank())))))[1]


def stored(model):
    return {name: p.grad for name, p in model.named_parameters()}


@on_torch
@pytest.mark.parametrize("foreach", [None, True, False])
@pytest.mark.parametrize("order", [2.0, np.inf])
def test_torchs_clipping_is_global(foreach, order):
    twins, clip = Twins(), framework().nn.utils.clip_grad_norm_
    for _ in range(3):
        both_backward(twins)
        close(*(clip(model.parameters(), 0.01, order, foreach=foreach) for model in (twins.sharded, twins.plain)))
        twins.update(stored(twins.sharded), stored(twins.plain))


@on_torch
def test_the_norm_of_one_gradient_is_global():
    import torch

    twins = Twins()
    both_backward(twins)
    for norm in (torch.norm, torch.linalg.vector_norm, lambda g: g.data.norm(2), lambda g: g.detach().float().norm(1)):
        close(*(norm(model.a.up.weight.grad) for model in (twins.sharded, twins.plain)))
    close(*(model.a.up.weight.grad.norm(dim=0) for model in (twins.sharded, twins.plain)))


@on_torch
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_a_step_on_all_ranks(fused):
    import torch

    twins, scaler = Twins(), torch.amp.GradScaler("cpu", 1024.0)
    optimizer = torch.optim.SGD(twins.sharded.parameters(), lr=0.1, fused=fused)
    for overflows in (False, True, False):
        both_backward(twins, scaler.scale)
        if overflows and hp.get_rank() == 0:
            twins.sharded.a.up.bias.grad[0] = np.inf
        if not overflows:
            sgd_step(twins.plain, stored(twins.plain))
        scaler.step(optimizer)
        scaler.update()
        twins.check_weights()
    assert scaler.get_scale() == 512


@on_torch
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_from_before_sharding_goes_on_with_its_state(options):
    twins = Twins(units=(), root=False)
    optimizers = [framework().optim.AdamW(model.parameters(), **options) for model in (twins.plain, twins.sharded)]
    for model, optimizer in zip((twins.plain, twins.sharded), optimizers):
        gradients(model, lambda model: energy(model(batch(9))))
        optimizer.step()
    hp.fully_shard(twins.sharded)
    for _ in range(3):
        both_backward(twins)
        for optimizer in optimizers:
            optimizer.step()
    twins.check_weights()


@pytest.mark.ranks(1, 2, backends=("mindspore",))
def test_parameters_from_before_sharding_refuse_to_train():
    model = seeded(stack())
    stale = framework().value_and_grad(lambda: energy(model(batch(0))), None, model.trainable_params())
    hp.fully_shard(model)
    with pytest.raises(RuntimeError, match="Build the optimizer and value_and_grad after sharding"):
        stale()


@pytest.mark.ranks(1, 2, links=LINKS)
@pytest.mark.parametrize("alone", [False, True])
def test_a_weight_used_outside_every_forward_is_refused(alone):
    twins = Twins()
    with pytest.raises(RuntimeError, match=r"'up.weight' of 'a' was used outside every sharded forward"):
        gradients(twins.sharded, lambda model: energy(model.a.up.weight) + (0 if alone else energy(model(batch(0)))))
    twins.train()


@pytest.mark.ranks(1, 3)
def test_a_penalty_on_the_shards_can_be_allowed(platform):
    def loss_of(model, rank):
        return energy(model(batch(rank))) + sum(platform.ops.sum(p * p) for p in parameters_of(model).values()) * 0.1

    twins = Twins()
    twins.sharded.set_allow_shard_gradients(True)
    for _ in range(3):
        twins.update(gradients(twins.sharded, lambda model: loss_of(model, hp.get_rank()))[1], twins.expected(loss_of))


@pytest.mark.ranks(2)
def test_optimizers_that_are_not_elementwise_are_refused():
    twins = Twins()
    both_backward(twins)
    matrices = [p for p in parameters_of(twins.sharded).values() if p.ndim == 2]
    if is_torch():
        uses = [lambda kind=kind: getattr(framework().optim, kind)(matrices).step() for kind in ("Muon", "Adafactor")]
    else:
        uses = [lambda: framework().nn.Lamb(matrices, 0.1), lambda: framework().nn.AdaFactor(matrices)]
    for use in uses:
        with pytest.raises(TypeError, match="looks at a weight as a whole"):
            use()
    twins.check_weights()


@pytest.mark.ranks(2)
def test_copying_and_replacing_are_refused():
    twins = Twins()
    for part in (twins.sharded, twins.sharded.a.up):
        with pytest.raises(TypeError, match="Copy the model before fully_shard"):
            copy.deepcopy(part)
    with pytest.raises(RuntimeError, match="cannot be replaced or removed"):
        twins.sharded.head.bias = parameter(1)
    twins.train()


@pytest.mark.ranks(2, backends=("torch",))
def test_second_derivatives_and_functional_transforms_are_refused():
    import torch

    twins = Twins()
    with pytest.raises(RuntimeError, match="create_graph=True cannot pass"):
        torch.autograd.grad(energy(twins.sharded(batch(0))), list(twins.sharded.parameters()), create_graph=True)
    with pytest.raises(RuntimeError, match=r"torch\.func transforms cannot pass"):
        torch.func.grad(lambda x: energy(twins.sharded(x)))(batch(0))
    twins.train()


@pytest.mark.ranks(2, backends=("torch",), links=LINKS)
def test_a_gradient_penalty_on_the_input_is_right():
    import torch

    def loss_of(model, x, rank):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return energy(slope)

    Twins().train(loss_of)


@pytest.mark.ranks(1, 2, backends=("torch",), links=LINKS)
def test_a_step_between_forward_and_backward_is_refused():
    twins = Twins()
    grads = both_backward(twins)
    loss = energy(twins.sharded(batch(0)))
    sgd_step(twins.sharded, grads)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(2, links=LINKS)
def test_an_activation_changed_in_place_is_still_caught():
    def forward(self, x):
        hidden = self.up(x)
        output = self.down(hidden)
        with no_grad():
            hidden.copy_(hidden * 2)
        return output

    twins = Twins(lambda: net(lambda self, x: self.a(x), a=net(forward, up=linear(), down=linear())), ["a"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(twins.sharded, lambda model: energy(model(batch(0))))


@pytest.mark.ranks(1, 2, backends=("torch",), links=LINKS)
def test_a_forward_that_writes_its_weight_is_refused():
    import torch

    model = hp.fully_shard(torch.nn.Embedding(6, 4, max_norm=0.1))
    with pytest.raises(RuntimeError, match=r"'weight' .* was changed in place while it was gathered"):
        model(torch.tensor([1, 5]))


@pytest.mark.ranks(2, backends=("torch",), links=LINKS)
def test_converting_a_sharded_model():
    twins = Twins().train(steps=1)
    for model in (twins.plain, twins.sharded):
        model.double()
    twins.train(lambda model, x, rank: energy(model(x.double())))


@pytest.mark.ranks(2, backends=("torch",), links=LINKS)
def test_one_rank_rebinds_its_shards():
    twins = Twins().train(steps=1)
    if hp.get_rank() == 1:
        twins.sharded.a.up.weight.data = twins.sharded.a.up.weight.data.clone()
    twins.train()


@pytest.mark.ranks(2, backends=("mindspore",), fresh=True)
def test_graph_compilation_is_refused():
    import mindspore

    class Compiled(mindspore.nn.Dense):
        @mindspore.jit
        def construct(self, x):
            return x @ self.weight

    with pytest.raises(ValueError, match="'a' is compiled by jit"):
        hp.fully_shard(net(lambda self, x: self.a(x), a=Compiled(4, 4)))
    model = hp.fully_shard(linear())

    @mindspore.jit
    def forward(x):
        return model(x)

    with pytest.raises(RuntimeError, match="cannot be compiled by jit or GRAPH_MODE"):
        forward(batch(0))
    mindspore.set_context(mode=mindspore.GRAPH_MODE)
    with pytest.raises(RuntimeError, match="cannot be compiled by jit or GRAPH_MODE"):
        model(batch(0))
