"""One layer of experts, spread over ranks, against one process."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.models.llama import FeedForward
from hyper_parallel.nn import Init, Linear
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import assert_near, parameters, randomize, sgd_step, to_numpy
from tests.tensor_parallel.test_styles import draw, line

EXPERTS, HIDDEN = 5, 8
# What is added to the logits, and how many experts a token visits.
ROUTINGS = {
    "balanced": ([0, 0, 0, 0, 0], 2),
    "skewed": ([2, 0, -1, 1, -2], 2),
    "an expert with no tokens": ([0, -9, 0, 0, 0], 2),
    "a rank that receives no tokens": ([0, 0, 0, -9, -9], 2),
    "a rank that sends no tokens": ([0, 0, 0, 0, 0], 3),
    "all to one expert": ([0, 0, 0, 9, 0], 1),
}


def mixture(device, top_k=2, **options):
    """Its logits start as the first features of each token."""
    shared = FeedForward(HIDDEN, 3, False, Init())
    router = hp.RouterOptions(top_k, normalize=top_k > 1, balance_loss_coef=0.3, z_loss_coef=0.001, **options)
    layer = randomize(hp.MixtureOfExperts(HIDDEN, 7, EXPERTS, router, shared_expert=shared))
    memory = hp.get_platform().memory
    memory.write(layer.gate.weight, memory.from_numpy(np.eye(EXPERTS, HIDDEN, dtype=np.float32), "cpu"))
    return native.placed(layer, device)


def network(device, top_k):
    """The first layer starts by doing nothing. It shows the gradient of the tokens."""
    memory, first = hp.get_platform().memory, native.placed(Linear(HIDDEN, HIDDEN), device)
    memory.write(first.weight, memory.from_numpy(np.eye(HIDDEN, dtype=np.float32), "cpu"))
    return native.module(lambda self, x: self.mlp(self.first(x)), mlp=mixture(device, top_k), first=first)


def rank_loss(model, device, routing, step, rank):
    length = 0 if routing == "a rank that sends no tokens" and rank == hp.get_world_size() - 1 > 0 else 4 + 3 * rank
    tokens = np.random.default_rng([step, rank]).normal(size=(2, length, HIDDEN))
    tokens[..., :EXPERTS] += ROUTINGS[routing][0]
    platform = hp.get_platform()
    output = model(platform.memory.from_numpy(np.float32(tokens), device))
    return platform.ops.sum(output * output) * 0.001 + hp.router_loss(model)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("chunks", [None, 3])
def test_every_routing_trains_as_one_process_does(platform, device, size, chunks):
    mesh = hp.init_device_mesh(device, (1, size), mesh_dim_names=("copies", "ep"))
    for routing, (bias, top_k) in ROUTINGS.items():
        reference, model = network(device, top_k), network(device, top_k)
        hp.parallelize_module(model, mesh["ep"], {"mlp": hp.ExpertParallel(chunks=chunks)})
        hp.fully_shard(model.mlp.experts, mesh=mesh["copies"])
        hp.fully_shard(model, mesh=mesh["ep"])
        for step in range(3):
            losses = []

            def mean(step=step, routing=routing, reference=reference, losses=losses):
                losses.extend(rank_loss(reference, device, routing, step, rank) for rank in range(size))
                return sum(losses[1:], losses[0]) / size

            _, expected = sgd_step(reference, mean, 3e-4)
            loss, grads = sgd_step(model, lambda: rank_loss(model, device, routing, step, hp.get_rank()), 3e-4)  # noqa: B023
            assert_near(loss, float(to_numpy(losses[hp.get_rank()])), f"{routing}: the loss")
            for name, grad in expected.items():
                assert_near(grads[name], grad, f"{routing}: the gradient of {name} in step {step}")
        load = hp.balance_experts(model)["mlp"]
        assert load.tolist() == hp.balance_experts(reference, mesh["copies"])["mlp"].tolist()
        assert (load == 0).tolist() == [max(bias) - own >= 9 for own in bias], routing


@pytest.mark.ranks(2, links=("gloo", "stand-in"))
def test_the_fused_path_gives_the_results_of_the_plain_one(platform, device):
    results, mesh = [], line(device, "ep")
    for chunks in (None, 1, 2, 16):
        model = hp.parallelize_module(network(device, 2), mesh, {"mlp": hp.ExpertParallel(chunks=chunks)})
        platform.modules.set_requires_grad(model.mlp.experts.up_proj, False)
        results.append(sgd_step(model, lambda net=model: rank_loss(net, device, "skewed", 0, hp.get_rank()), 0))
    for loss, grads in results[1:]:
        assert_near(loss, results[0][0], "the loss")
        for name, grad in results[0][1].items():
            assert_near(grads[name], grad, name)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("score_function", ["softmax", "sigmoid"])
def test_each_token_gets_the_weighted_outputs_of_its_experts(platform, device, score_function):
    layer, tokens = mixture(device, score_function=score_function, bias_update_rate=0.1), draw(device, 0, 9, HIDDEN)
    bias = np.float32([0.3, 0, -0.3, 0, 0])  # it chooses, but does not weigh
    platform.memory.write(layer.gate.expert_bias, platform.memory.from_numpy(bias, "cpu"))
    gate, up, down = (to_numpy(p).reshape(EXPERTS, HIDDEN, -1) for p in parameters(layer.experts).values())
    expected = to_numpy(layer.shared_expert(tokens))
    for row, token in zip(expected, to_numpy(tokens)):
        odds = np.exp(token[:EXPERTS])
        scores = odds / (odds.sum() if score_function == "softmax" else 1 + odds)
        chosen = np.argsort(scores + bias)[-2:]
        for expert in chosen:
            gated = token @ gate[expert]
            output = down[expert] @ (gated / (1 + np.exp(-gated)) * (token @ up[expert]))
            row += output * scores[expert] / scores[chosen].sum()
    assert_near(to_numpy(layer(tokens)), expected, "the output")


@pytest.mark.ranks(2)
def test_misuse_is_refused_by_name(platform, device):
    mesh, style = line(device), hp.ExpertParallel()

    def spread(layer):
        return hp.parallelize_module(layer, mesh, style)

    def split(layer):
        return hp.parallelize_module(layer, mesh, {"experts": hp.ExpertTensorParallel()})

    for error, message, action in [
        (ValueError, "cannot visit 6 of 5", lambda: mixture(device, 6)),
        (ValueError, "'softmax' or 'sigmoid'", lambda: hp.RouterOptions(score_function="tanh")),
        (ValueError, "z_loss_coef must be a finite", lambda: hp.RouterOptions(z_loss_coef=float("nan"))),
        (ValueError, "positive whole numbers", lambda: hp.MixtureOfExperts(4, 0, 2)),
        (ValueError, "chunks is from 1", lambda: hp.ExpertParallel(chunks=0)),
        (ValueError, r"shape \[..., seq, 8\]", lambda: mixture(device)(draw(device, 0, 3, 7))),
        (ValueError, "one flag a token", lambda: mixture(device)(draw(device, 0, 3, 8), draw(device, 0, 4) > 0)),
        (TypeError, "goes on a MixtureOfExperts", lambda: spread(native.linear(2, 2))),
        (ValueError, "too few for 2 ranks", lambda: spread(hp.MixtureOfExperts(4, 4, 1, hp.RouterOptions(1)))),
        (ValueError, "already has an ExpertParallel", lambda: spread(spread(mixture(device)))),
        (ValueError, "before fully_shard", lambda: spread(hp.fully_shard(mixture(device), mesh=mesh))),
        (ValueError, "overlaps", lambda: spread(split(mixture(device)))),
        (ValueError, "overlaps", lambda: hp.fully_shard(spread(mixture(device)), mesh=mesh)),
    ]:
        with pytest.raises(error, match=message):
            action()


@pytest.mark.ranks(2, backends=("mindspore",), links=("simulated",))
def test_on_ascend_a_layer_syncs_once_and_runs_grouped_kernels(platform, device):
    from tests.harness import stand_in_device

    mesh, rank, routing = line(device, "ep"), hp.get_rank(), "an expert with no tokens"

    def counted_step(model, loss):
        for _ in range(2):  # the first moves the new parameters
            stand_in_device.syncs.clear()
            stand_in_device.kernels.clear()
            _, grads = platform.autograd.value_and_grad(loss, list(parameters(model.mlp.experts).values()))
        return grads, list(stand_in_device.syncs), stand_in_device.kernels["gmm"]

    reference = network(device, 2)
    wholes, syncs, _ = counted_step(reference, lambda: sum(rank_loss(reference, device, routing, 0, r) for r in (0, 1)))
    assert not syncs, syncs
    assert not to_numpy(wholes[0])[HIDDEN : 2 * HIDDEN].any()
    for chunks in (None, 1):
        model = hp.parallelize_module(network(device, 2), mesh, {"mlp": hp.ExpertParallel(chunks=chunks)})
        grads, syncs, products = counted_step(model, lambda net=model: rank_loss(net, device, routing, 0, rank))
        assert len(syncs) == 1 and 7 <= products <= 9, (syncs, products)
        for grad, whole in zip(grads, wholes):
            assert_near(to_numpy(grad), np.split(to_numpy(whole), [3 * HIDDEN])[rank] / 2, "an expert's gradient")
