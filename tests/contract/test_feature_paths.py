"""Strided inputs and strided gradients on the paths that the features take to a group.

Every group refuses a tensor that is not contiguous, so a path that forgets to copy one raises here.
"""

import itertools

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import Partial, Replicate, Shard
from hyper_parallel.context_parallel.style import MODES
from hyper_parallel.expert_parallel.layer import MATRICES, Experts
from hyper_parallel.nn import AttentionCore, Init

from .support import NOT_CONTIGUOUS, assert_equal, blaming, leaf, module_of, noise, verifies
from .test_sharding import filled, parameters_of

FORWARD, BACKWARD, ADJOINT = "layout.forward-contiguous", "layout.backward-contiguous", "autograd.adjoint"
on_both_kinds_of_link = pytest.mark.ranks(2, 3, links=("default", "stand-in"))


def turned(platform, tensor):
    return platform.ops.transpose(tensor, -1, -2)


def run_strided(platform, device, function, inputs, cotangent, weights=()):
    """The output, and the gradients of the inputs and weights. Inputs and the output's gradient are strided."""
    leaves, outputs = [leaf(platform, array.swapaxes(-1, -2), device) for array in inputs], []

    def loss():
        with blaming(FORWARD, NOT_CONTIGUOUS):
            outputs.append(function(*[turned(platform, x) for x in leaves]))
        factor = platform.memory.from_numpy(cotangent.swapaxes(-1, -2), device)
        return platform.ops.sum(turned(platform, outputs[0]) * factor)

    with blaming(BACKWARD, NOT_CONTIGUOUS):
        _, grads = platform.autograd.value_and_grad(loss, [*leaves, *weights])
    wholes = [hp.full_tensor(grad, like=weight) for grad, weight in zip(grads[len(leaves) :], weights)]
    return [outputs[0], *[turned(platform, grad) for grad in grads[: len(leaves)]], *wholes]


def check(platform, results, expected):
    for position, (result, values) in enumerate(zip(results, expected, strict=True)):
        assert_equal(platform, result, values, ADJOINT if position else FORWARD, 1e-4)


def line(device):
    return hp.init_device_mesh(device, (hp.get_world_size(),))


def part(whole, placement):
    """This rank's, of an array that is replicated or cut into chunks."""
    if not isinstance(placement, Shard):
        return whole
    step = -(-whole.shape[placement.dim] // hp.get_world_size())
    return np.split(whole, step * np.arange(1, hp.get_world_size()), placement.dim)[hp.get_rank()]


def each_rank(seed, shape):
    return np.stack([noise(seed, rank, shape=shape) for rank in range(hp.get_world_size())])


REDUCE = {"sum": np.sum, "avg": np.mean, "max": np.max}
PLACEMENTS = [Replicate(), Shard(0), Shard(1), *map(Partial, REDUCE)]


@verifies(FORWARD, BACKWARD, ADJOINT)
@on_both_kinds_of_link
@pytest.mark.parametrize("shape", [(6, 6), (5, 7)], ids=["even", "uneven"])
def test_redistribute_between_every_pair_of_placements(platform, device, shape):
    mesh, rank, size = line(device), hp.get_rank(), hp.get_world_size()
    terms, grad = each_rank(0, shape), noise(1, shape=shape)
    for source, target in itertools.permutations(PLACEMENTS, 2):
        whole = REDUCE[source.reduce_op](terms, 0) if isinstance(source, Partial) else terms[0]
        local = terms[rank] if isinstance(source, Partial) else part(whole, source)
        # A gradient is the derivative with respect to this rank's term. Ranks that all hold a maximum share it.
        given = grad / size if target in (Partial("avg"), Partial("max")) else part(grad, target)
        share = {Partial("avg"): 1 / size, Partial("max"): local == whole[: len(local), : local.shape[1]]}

        def move(x, source=source, target=target):
            return hp.DTensor.from_local(x, mesh, [source], shape=shape).redistribute(mesh, [target]).to_local()

        output, back = run_strided(platform, device, move, [local], given)
        if isinstance(target, Partial):
            (everyones,) = mesh.get_group().all_gather([platform.memory.copy(output)], [terms.shape], "comparing")()
            reduced = REDUCE[target.reduce_op](platform.memory.to_numpy(everyones), 0)
            output = platform.memory.from_numpy(reduced, device)
        check(platform, [output, back], [part(whole, target), part(grad, source) * share.get(source, 1)])


@verifies(FORWARD, BACKWARD, ADJOINT)
@on_both_kinds_of_link
def test_a_replicated_value_that_each_rank_uses_differently(platform, device):
    mesh, whole, grads = line(device), noise(0, shape=(5, 7)), each_rank(1, (5, 7))
    for source in (Replicate(), Shard(0), Shard(1)):

        def use(x, source=source):
            gathered = hp.DTensor.from_local(x, mesh, [source]).redistribute(mesh, [Replicate()])
            return gathered.to_local(grad_placements=[Partial()])

        results = run_strided(platform, device, use, [part(whole, source)], grads[hp.get_rank()])
        check(platform, results, [whole, part(grads.sum(0), source)])


@verifies(FORWARD, BACKWARD, ADJOINT)
@on_both_kinds_of_link
@pytest.mark.parametrize("style", [hp.ColwiseParallel, hp.RowwiseParallel])
def test_a_linear_layer_between_any_layouts(platform, device, style):
    mesh, x, grad = line(device), noise(0, shape=(6, 7)), noise(1, shape=(6, 5))
    values = {"weight": noise(2, shape=(5, 7)), "bias": noise(3, shape=(5,))}
    y = x @ values["weight"].T + values["bias"]
    for source, target in itertools.product((Replicate(), Shard(0), Shard(1)), repeat=2):
        layer = filled(platform, device, hp.nn.Linear(7, 5, bias=True), values)
        hp.parallelize_module(layer, mesh, style(input_layouts=source, output_layouts=target))
        results = run_strided(
            platform, device, layer, [part(x, source)], part(grad, target), [layer.weight, layer.bias]
        )
        check(platform, results, [part(y, target), part(grad @ values["weight"], source), grad.T @ x, grad.sum(0)])


def turned_product(platform, device, weight):
    """It uses its weight transposed, so the weight's gradient is strided too."""

    def forward(self, x):
        return x * platform.ops.sum(turned(platform, self.weight) * platform.memory.from_numpy(weight.T + 1, device))

    return module_of(platform, forward, weight=leaf(platform, weight, device))


@verifies(FORWARD, BACKWARD, ADJOINT)
@on_both_kinds_of_link
@pytest.mark.parametrize("feature", ["sequence parallel", "fully_shard"])
def test_the_gradient_of_a_weight_is_reduced_over_the_ranks(platform, device, feature):
    weight, xs, grads, rank = noise(0, shape=(5, 3)), each_rank(1, (2, 4)), each_rank(2, (2, 4)), hp.get_rank()
    layer, total = turned_product(platform, device, weight), (weight + 1) * (xs * grads).sum()
    if feature == "fully_shard":
        hp.fully_shard(layer, mesh=line(device))
        total /= hp.get_world_size()
    else:
        hp.parallelize_module(layer, line(device), hp.SequenceParallel())
    results, gain = run_strided(platform, device, layer, [xs[rank]], grads[rank], [layer.weight]), weight * (weight + 1)
    check(platform, results, [xs[rank] * gain.sum(), grads[rank] * gain.sum(), total])


@verifies(FORWARD, BACKWARD, ADJOINT)
@on_both_kinds_of_link
@pytest.mark.parametrize("mode", MODES)
def test_attention_over_a_sequence_in_parts(platform, device, mode):
    *inputs, grad = (noise(seed, shape=(1, heads, 7, 4)) for seed, heads in enumerate((6, 2, 2, 6)))
    expected = map(platform.memory.to_numpy, run_strided(platform, device, AttentionCore(), inputs, grad))
    core = hp.parallelize_module(AttentionCore(), line(device), hp.ContextParallel(mode))
    results = run_strided(platform, device, core, [part(x, Shard(2)) for x in inputs], part(grad, Shard(2)))
    check(platform, results, [part(whole, Shard(2)) for whole in expected])


@verifies(FORWARD, BACKWARD, ADJOINT)
@on_both_kinds_of_link
@pytest.mark.parametrize("chunks", [None, 2])
def test_tokens_go_to_their_experts_and_back(platform, device, size, chunks):
    tokens, weights, grad = (noise(seed, shape=(3 * size, width)) for seed, width in enumerate((4, 2, 4)))
    choices = np.argsort(noise(3, shape=(3 * size, 5)))[:, :2]

    def run(experts, cut):
        inputs, matrices = [cut(tokens), cut(weights)], [getattr(experts, name) for name in MATRICES]
        chosen = platform.memory.from_numpy(cut(choices), device)
        return run_strided(platform, device, lambda *x: experts(*x, chosen), inputs, cut(grad), matrices)

    plain, spread = (filled(platform, device, Experts(4, 3, 5, Init())) for _ in range(2))
    hp.parallelize_module(spread, line(device), hp.ExpertParallel(chunks=chunks))
    wholes = list(map(platform.memory.to_numpy, run(plain, lambda array: array)))
    expected = [*[part(whole, Shard(0)) for whole in wholes[:3]], *[whole / size for whole in wholes[3:]]]
    check(platform, run(spread, lambda array: part(array, Shard(0))), expected)


@verifies(FORWARD, BACKWARD, ADJOINT)
@on_both_kinds_of_link
@pytest.mark.parametrize("schedule", [hp.Schedule1F1B, hp.ScheduleZeroBubble])
@pytest.mark.parametrize("contract", [FORWARD, BACKWARD])
def test_pipeline_messages(platform, device, size, schedule, contract):
    """A transpose at a stage's end makes its output strided, and one at its start the gradient of its input."""

    def forward(self, x):
        return turned(platform, x * self.weight) if contract == FORWARD else turned(platform, x) * self.weight

    def loss_of(output, target):
        return platform.ops.mean(output * target)

    layers = [module_of(platform, forward, weight=leaf(platform, noise(i, shape=(3, 3)), device)) for i in range(size)]
    x, target = (platform.memory.from_numpy(noise(seed, 1, shape=(4, 3, 3)), device) for seed in range(2))

    def one_process(x=x):
        for layer in layers:
            x = layer(x)
        return loss_of(x, target)

    own = layers[hp.get_rank()]
    value, (expected,) = platform.autograd.value_and_grad(one_process, list(parameters_of(platform, own).values()))
    pipeline = schedule(hp.PipelineStage(own, hp.get_rank(), size, device), 4, loss_of)
    with blaming(contract, NOT_CONTIGUOUS):
        pipeline.step(x, target=target)
    assert_equal(platform, pipeline.take_gradients()[0], platform.memory.to_numpy(expected), ADJOINT, 1e-5)
    if hp.get_rank() == size - 1:
        assert_equal(platform, pipeline.loss, float(value), FORWARD, 1e-5)
