"""`linear_cross_entropy` against a head and a loss written out in float64."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import ColwiseParallel, RowwiseParallel
from hyper_parallel.platform.common.collectives import even_ranges
from hyper_parallel.tensor_parallel import head_terms
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import assert_near, assert_trains_alike, parameters, randomize, to_numpy
from tests.tensor_parallel.test_styles import line


def small_tiles(width=3):
    return mock.patch.multiple(head_terms, HOST_TILE_BYTES=0, DEVICE_TILE_BYTES=0, NARROWEST=width)


def expected(hidden, weight, bias, labels, factors, scale, cap):
    """Each token's loss, and the gradients of their sum with these factors."""
    rows, flat = hidden.reshape(-1, hidden.shape[-1]).astype(np.float64), labels.ravel()
    logits = (rows @ weight.T + bias) * scale
    logits, slope = (cap * np.tanh(logits / cap), 1 - np.tanh(logits / cap) ** 2) if cap else (logits, 1)
    total, is_label = np.logaddexp.reduce(logits, 1, keepdims=True), flat[:, None] == np.arange(len(weight))
    grad = (np.exp(logits - total) - is_label) * (factors.ravel() * (flat >= 0))[:, None] * slope * scale
    losses = ((total - logits) * is_label).sum(1).reshape(labels.shape)
    return losses, [(grad @ weight).reshape(hidden.shape), grad.T @ rows, grad.sum(0)]


@pytest.mark.ranks(1, 3, links=("default", "simulated"))
def test_any_sizes_and_options_give_the_plain_loss_and_gradients(platform, device):
    draw, memory, ops, mesh = np.random.default_rng(0), platform.memory, platform.ops, line(device)
    for case in range(24):
        shape = [(7,), (2, 5), (1, 1), (2, 3, 2)][case % 4]
        width, size = map(int, draw.integers([2, 3], [9, 15]))
        hidden, weight, bias = (draw.standard_normal(s, np.float32) for s in ((*shape, width), (size, width), size))
        labels = np.where(draw.random(shape) < draw.choice([0, 0.5, 0.5, 1]), -100, draw.integers(size, size=shape))
        reduction, scale, cap = ("sum", "none", "mean")[case % 3], draw.choice([1, 0.5, 40]), draw.choice([None, 2.0])
        has_bias, is_split, is_tiled, on_host = draw.random(4) < [0.5, 0.6, 0.8, 0.5]
        factors = draw.random(shape, np.float32) if reduction == "none" else np.full(shape, 3, np.float32)
        share = factors / max(1, (labels >= 0).sum()) if reduction == "mean" else factors
        losses, grads = expected(hidden, weight, bias * has_bias, labels, share, scale, cap)
        run = even_ranges(size, mesh.size())[mesh.get_local_rank()] if is_split else range(size)
        arrays, grads = (
            [first, second[run], third[run]][: 2 + has_bias] for first, second, third in ((hidden, weight, bias), grads)
        )
        leaves = [platform.modules.new_parameter(memory.from_numpy(array, device)) for array in arrays]
        options = {
            "reduction": reduction,
            "logit_scale": scale,
            "soft_cap": cap,
            "device_mesh": mesh if is_split else None,
        }
        given = labels if on_host else memory.from_numpy(labels, device)

        def objective(leaves=leaves, given=given, options=options, factors=factors):
            loss = hp.linear_cross_entropy(*leaves[:2], given, *leaves[2:], **options)
            return ops.sum(loss * memory.from_numpy(factors, device)) if loss.ndim else loss * 3

        with small_tiles() if is_tiled else contextlib.nullcontext():
            value, found = platform.autograd.value_and_grad(objective, leaves)
        is_empty_mean = reduction == "mean" and (labels < 0).all()
        np.testing.assert_allclose(float(value), np.nan if is_empty_mean else (losses * share).sum(), 1e-4, 1e-4)
        for grad, wanted in zip(found, grads):
            np.testing.assert_allclose(
                to_numpy(grad), wanted, 1e-3, 2e-5 * scale * (1 + abs(wanted).max()), err_msg=str(case)
            )


@pytest.mark.ranks(2)
def test_a_rank_whose_logits_are_all_masked_has_no_part_in_the_gradient(platform, device):
    draw, mesh, labels = np.random.default_rng(0), line(device), np.array([0, -100, 3, 2, 1])
    hidden, weight = (draw.standard_normal(shape, np.float32) for shape in ((5, 4), (8, 4)))
    bias, own = np.repeat(np.float32([0, -np.inf]), 4), even_ranges(8, 2)[mesh.get_local_rank()]
    arrays = hidden, weight[own], bias[own]
    leaves = [platform.modules.new_parameter(platform.memory.from_numpy(array, device)) for array in arrays]
    _, found = platform.autograd.value_and_grad(
        lambda: hp.linear_cross_entropy(*leaves[:2], labels, leaves[2], device_mesh=mesh, reduction="sum"), leaves
    )
    _, (first, second, third) = expected(hidden, weight, bias.clip(-1e4), labels, np.ones(5), 1, None)
    for grad, wanted in zip(found, (first, second[own], third[own])):
        np.testing.assert_allclose(to_numpy(grad), wanted, 1e-4, 1e-5)


def tied_model(device, fuses=False):
    embed, head = native.nn().Embedding(11, 6), native.linear(6, 11, bias=False)
    head.weight = next(iter(parameters(embed).values()))

    def forward(self, ids, labels):
        if not fuses:
            return hp.get_platform().ops.cross_entropy(self.head(self.embed(ids)), labels)
        return hp.linear_cross_entropy(self.embed(ids), self.head.weight, labels, reduction="sum")

    return native.placed(randomize(native.module(forward, embed=embed, head=head)), device)


def batch(platform, device, step):
    ids, labels = np.random.default_rng(step).integers(11, size=(2, 3, 5))
    labels[0, :3] = -100
    return [platform.memory.from_numpy(array, device) for array in (ids, labels)]


@pytest.mark.ranks(1, 4)
def test_a_tied_head_trains_alike_when_it_is_split_and_sharded(platform, device):
    size = min(2, hp.get_world_size())
    mesh = hp.init_device_mesh(device, (size, size), mesh_dim_names=("dp", "tp"))
    reference, model = tied_model(device), tied_model(device, fuses=True)
    hp.parallelize_module(model, mesh["tp"], {"embed": RowwiseParallel(), "head": ColwiseParallel()})
    hp.fully_shard(model, mesh=mesh["dp"])
    with small_tiles():
        losses = (lambda step, m=m: m(*batch(platform, device, step)) / 12 for m in (reference, model))
        assert_trains_alike(reference, model, *losses)


@pytest.mark.ranks(2)
def test_a_cut_weight_brings_its_mesh_and_mistakes_are_named(platform, device):
    mesh, model, (ids, labels) = line(device), tied_model(device), batch(platform, device, 0)
    hidden, whole = model.embed(ids), platform.memory.copy(model.head.weight)
    loss, fused = float(model(ids, labels)) / 12, hp.linear_cross_entropy
    hp.parallelize_module(model, mesh, {"embed": RowwiseParallel(), "head": ColwiseParallel()})
    with small_tiles():
        assert_near(float(fused(hidden, model.head.weight, labels)), loss, "the loss")
    assert_near(float(fused(hidden, model.head.weight, labels)), loss, "the loss of one tile")
    nothing = platform.ops.narrow(hidden, 1, 0, 0), whole, np.zeros((3, 0), np.int64)
    assert float(fused(*nothing, reduction="sum")) == 0 and fused(*nothing, reduction="none").shape == (3, 0)
    by_features = hp.parallelize_module(native.placed(native.linear(12, 11), device), mesh, RowwiseParallel())
    sharded = hp.fully_shard(tied_model(device))
    for error, words, arguments, options in [
        (IndexError, "include 11, which is outside", (hidden, whole, labels * 0 + 11), {}),
        (ValueError, "need labels of shape", (hidden, whole, labels[0]), {}),
        (TypeError, "must be integers", (hidden, whole, np.zeros((3, 5))), {}),
        (ValueError, "The arguments are hidden, weight", (whole, hidden, labels), {}),
        (ValueError, "needs a bias of shape", (hidden, whole, labels, whole), {}),
        (ValueError, "soft_cap positive", (hidden, whole, labels), {"soft_cap": 0}),
        (TypeError, "would get no gradient", (hidden, whole, labels), {"logit_scale": platform.ops.sum(whole)}),
        (ValueError, "reduction must be", (hidden, whole, labels), {"reduction": "avg"}),
        (ValueError, "pass the device_mesh", (hidden, whole, labels), {"vocab_size": 22}),
        (ValueError, "the same logits", (hidden, whole, labels), {"device_mesh": mesh}),
        (ValueError, "cut along the vocabulary", (hidden, by_features.weight, labels), {}),
        (RuntimeError, "shard of its weight", (hidden, sharded.head.weight, labels), {}),
    ]:
        with pytest.raises(error, match=words):
            fused(*arguments, **options)


@pytest.mark.ranks(1, backends=("torch",))
def test_sixteen_bits_round_as_a_linear_layer_does_and_a_frozen_head_is_spared():
    import torch

    torch.manual_seed(0)
    hidden, weight, labels = torch.randn(40, 16), torch.randn(50, 16), torch.randint(50, (40,))

    def plain(hidden, weight, labels):
        return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels)

    for dtype, casts in (torch.bfloat16, False), (torch.float32, True):
        results = []
        for function in plain, hp.linear_cross_entropy:
            leaves = [each.to(dtype).clone().requires_grad_() for each in (hidden, weight)]
            with small_tiles(), torch.autocast("cpu", enabled=casts):
                loss = function(*leaves, labels)
            with small_tiles():
                results.append([loss, *torch.autograd.grad(loss, leaves)])
        for wanted, found in zip(*results):
            assert found.dtype == wanted.dtype and (found - wanted).norm() <= 4e-3 * wanted.norm()
    with small_tiles():
        grads = [
            torch.autograd.grad(f(hidden.requires_grad_(), weight, labels), hidden)
            for f in (plain, hp.linear_cross_entropy)
        ]
    torch.testing.assert_close(*grads)


@pytest.mark.ranks(1, backends=("torch",), links=("hollow-cuda",))
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_at_real_sizes_it_takes_a_quarter_of_the_memory_and_never_waits(dtype):
    from benchmarks.head import measured

    plain, fused, halved = (measured(dtype, way) for way in ("plain", "fused", "half"))
    assert 4 * fused.peak <= plain.peak
    assert halved.busy < 0.6 * fused.busy and not (fused.syncs or halved.syncs or fused.faults or halved.faults)
