"""`parallelize` on our own models, on both frameworks."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models, nn
from hyper_parallel.core.axes import axes_of
from hyper_parallel.core.optimizer import step_optimizer
from hyper_parallel.errors import UsageError
from hyper_parallel.platform import autograd, memory, modules
from hyper_parallel.platform.common.walk import named_parameters
from tests.families.compare import mesh_of

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "initializer_range": 0.2}


def build(has_experts):
    if has_experts:
        return models.MoE(models.MoEConfig(**SIZES, num_experts=3, router_aux_loss_coef=0.3))
    return models.Llama(models.LlamaConfig(**SIZES, tie_word_embeddings=True))


def call(model, step, data_rank, device):
    ids = np.random.default_rng([step, data_rank]).integers(37, size=(2, 11))
    labels, documents = np.where(ids % 5, ids, -100), np.arange(11) // np.array([[4], [7]])
    ids, labels, documents = (memory.from_numpy(array, device) for array in (ids, labels, documents))
    return model(ids, mask=nn.AttentionMask(document_ids=documents), labels=labels)


def assert_trains_alike(device, fused_loss=False, **sizes):
    with hp.init_empty_weights():
        whole, model = (build("ep" in sizes) for _ in range(2))
    hp.materialize(whole, device=device)
    hp.materialize(hp.parallelize(model, mesh_of(device, **sizes), recompute="full", fused_loss=fused_loss))
    data = axes_of(model).data
    rank, ranks = data.get_local_rank(), data.size()
    right, found = ([weight for _, weight in named_parameters(modules, each)] for each in (whole, model))
    optimizers = [hp.AdamW(weights, 0.01, eps=1e-3) for weights in (right, found)]

    def take(step):
        with autograd.no_grad():
            first, second = (call(each, step, rank, device) for each in (whole, model))
            assert (second.logits is None) == fused_loss and second[0] is second.loss
            for name in ("loss",) if fused_loss else ("loss", "logits"):
                np.testing.assert_allclose(*(memory.to_numpy(getattr(out, name)) for out in (first, second)), atol=2e-4)
        _, wanted = autograd.value_and_grad(
            lambda: sum(call(whole, step, r, device).loss for r in range(ranks)) / ranks, right
        )
        _, grads = autograd.value_and_grad(lambda: call(model, step, rank, device).loss, found)
        for weight, grad, expected in zip(found, grads, wanted):
            np.testing.assert_allclose(
                memory.to_numpy(hp.full_grad(weight, grad)), memory.to_numpy(expected), atol=2e-5, rtol=2e-3
            )
        step_optimizer(optimizers[0], right, wanted)
        step_optimizer(optimizers[1], found, grads)

    for step in range(3):
        take(step)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axes", ["cp tp", "tp dp", "ep cp", "dp_replicate ep", "ep tp"])
def test_two_axes(axes, device):
    assert_trains_alike(device, **dict.fromkeys(axes.split(), 2))


@pytest.mark.ranks(2, links=("simulated",))
def test_on_an_accelerator(device):
    for axis in ("tp", "cp", "ep"):
        assert_trains_alike(device, **{axis: 2})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["tp", "cp", "ep"])
def test_with_a_fused_loss(axis, device):
    assert_trains_alike(device, fused_loss=True, **{axis: 2})


@pytest.mark.ranks(1)
def test_one_rank(device):
    assert_trains_alike(device, dp=1, ep=1, cp=1, tp=1)


@pytest.mark.ranks(2)
def test_what_it_cannot_do_is_refused_by_name(device):
    for model, sizes, words in [
        (build(False), {"model": 2}, "mesh_dim_names from pp, dp_replicate"),
        (build(False), {"ep": 2}, "has none"),
        (build(False), {"pp": 2}, "without pp"),
        (nn.Linear(4, 4), {"tp": 2}, "no plan by which to split a Linear over tp"),
    ]:
        with pytest.raises(UsageError, match=words):
            hp.parallelize(model, mesh_of(device, **sizes))
    with pytest.raises(ValueError, match="recompute is one of"):
        hp.parallelize(build(False), recompute="all")
    with pytest.raises(UsageError, match="Call linear_cross_entropy in its forward"):
        hp.parallelize(nn.Linear(4, 4), fused_loss=True)
    assert isinstance(hp.parallelize(nn.Linear(4, 4), mesh_of(device, DP=2)), hp.FSDPModule)
