"""The split backward defers weight gradients, repeats no work, and frees what it holds."""

import gc
import operator
import random
import weakref

import numpy as np
import pytest

import hyper_parallel as hp
from tests.pipeline import toy

from .support import assert_equal, covers, leaf, noise, on_one_rank, on_two_ranks, verifies


class Probe:
    """An identity that logs its backward. The graph owns it, so it lives as long as the graph."""

    def __init__(self, log, name):
        self.log, self.name = log, name

    def forward(self, x):
        return (hp.get_platform().memory.alias(x),)

    def backward(self, grad):
        self.log.append(self.name)
        return (grad,)


class Product:
    def __init__(self, log):
        self.log = log

    def forward(self, x, w):
        self.x, self.w = map(hp.get_platform().memory.alias, (x, w))
        return (self.x * self.w,)

    def backward(self, grad):
        self.log.append("product")
        return grad * self.w, grad * self.x


def split_backward(platform, device, function, weights, log):
    """The log after each half of the pass, once the gradients are known to be those of a whole one."""
    anchor = platform.modules.new_parameter(toy.tensor(np.full((3, 3), 0.5), device))
    _, expected = platform.autograd.value_and_grad(lambda: function(anchor * 1), weights)
    log.clear()
    with platform.autograd.record():
        loss = function(anchor * 1)
    finish = platform.autograd.backward_inputs([loss], [toy.tensor(1.0, device)], anchor, weights)
    assert all(platform.modules.grad(weight) is None for weight in weights)
    first = list(log)
    grads = finish() or [platform.modules.grad(weight) for weight in weights]
    for grad, wanted in zip(grads, expected):
        assert_equal(platform, grad, toy.array(wanted), "autograd.complete", 1e-4)
    return first, log[len(first) :]


@covers("autograd.record", "autograd.backward", "autograd.backward_inputs")
@verifies("autograd.complete")
@on_one_rank
@pytest.mark.parametrize("in_halves", [False, True])
def test_live_graphs_run_backward_in_any_order_from_the_gradients_given(platform, device, in_halves):
    autograd, ops, start = platform.autograd, platform.ops, noise(0, shape=(3, 4))
    anchor, weight, unused = (leaf(platform, array, device) for array in (np.float32([1]), start, start))
    graphs, arrived = [], []

    class Entry(Probe):
        def backward(self, grad):
            arrived.append(platform.memory.copy(grad))
            return (grad,)

    with autograd.no_grad():
        for seed in (1, 2):
            x = noise(seed, shape=(2, 4))
            with autograd.record():
                (inputs,) = autograd.apply(Entry([], ""), [toy.tensor(x, device) * anchor])
                graphs.append((x, [ops.linear(inputs, weight), weight * 2]))
            assert not autograd.is_recording()
    for seed, (x, outputs) in enumerate(reversed(graphs)):
        given = [noise(seed, 3, shape=(2, 3)), noise(seed, 4, shape=(3, 4))]
        arguments = outputs, [toy.tensor(array, device) for array in given], anchor, [weight, unused]
        finish = autograd.backward_inputs(*arguments) if in_halves else autograd.backward(*arguments).copy
        assert_equal(platform, arrived.pop(), given[0] @ start, "autograd.complete", 1e-5)
        grads = finish() or [platform.modules.grad(weight), platform.modules.grad(unused)]
        assert_equal(platform, grads[0], given[0].T @ x + 2 * given[1], "autograd.complete", 1e-5)
        assert grads[1] is None and not arrived
        platform.modules.set_grad(weight, None)


@covers("autograd.backward_inputs")
@verifies("autograd.complete")
@on_one_rank
def test_each_half_runs_its_own_nodes_once(platform, device):
    ops, log = platform.ops, []
    weights = toy.trainable(toy.module(None, device, w=(3, 3), b=(3,), c=(3, 3)))

    def function(x):
        (w,) = platform.autograd.apply(Probe(log, "weight"), [weights[0]])
        for layer in range(2):
            (x,) = platform.autograd.apply(Probe(log, f"input {layer}"), [ops.sigmoid(x)])
            x = ops.linear(x, w, weights[1])
            x.register_hook(lambda grad: grad * 3)
        return ops.sum(platform.autograd.apply(Product(log), [x, weights[2]])[0])

    assert split_backward(platform, device, function, weights, log) == (["product", "input 1", "input 0"], ["weight"])


@covers("autograd.backward_inputs")
@verifies("autograd.complete")
@on_one_rank
def test_the_halves_add_up_for_any_mix_of_our_nodes_and_the_framework_s(platform, device):
    """A framework may free a node of ours as soon as no other node leads to it."""
    ops, apply, draw = platform.ops, platform.autograd.apply, random.Random(0)
    for _ in range(100):
        weights = toy.trainable(toy.module(None, device, a=(3, 3), b=(3, 3), c=(3, 3)))
        steps = [(index, draw.randrange(3), draw.randrange(3), draw.randrange(4)) for index in (0, 1, 2, 1)]

        def function(x, weights=weights, steps=steps):
            sides = lambda t: t, lambda t: apply(Probe([], ""), [t])[0], ops.sigmoid
            products = ops.linear, lambda x, w: apply(Product([]), [x, w])[0], operator.mul, operator.add
            with platform.autograd.swap_saved(lambda _: None):  # as under recompute, saved inputs hold no nodes
                for index, left, right, product in steps:
                    x = products[product](sides[left](x), sides[right](weights[index]))
            return ops.sum(x)

        split_backward(platform, device, function, weights, [])


@on_two_ranks
@pytest.mark.parametrize("name", ["gpipe", "1f1b", "zero_bubble"])
def test_live_activations_do_not_grow_with_the_microbatches(platform, device, name):
    graphs, outputs, counts = weakref.WeakSet(), [], []

    def forward(self, x):
        graphs.add(probe := Probe([], ""))
        (y,) = platform.autograd.apply(probe, [platform.ops.linear(x, self.weight)])
        counts.append((len(graphs), sum(output() is not None for output in outputs)))
        return platform.ops.sigmoid(platform.ops.linear(y, self.weight)), watched()

    def watched():
        """A tensor whose memory can be seen to go, once nothing holds it for sending."""
        outputs.append(weakref.ref(values := np.zeros(4, np.float32)))
        tensor = platform.memory.host_tensor(values)
        return tensor if device == "cpu" else platform.memory.copy(tensor, device)

    first, last = (
        toy.module(forward, device, weight=(3, 3)),
        toy.module(lambda s, x, _: forward(s, x)[0], device, weight=(3, 3)),
    )
    gc.disable()  # reference counts alone must free them
    try:
        for microbatches in 4, 16:
            counts.clear()
            stages = toy.own_stages([first, last], device)
            schedule = toy.SCHEDULES[name](stages, microbatches, lambda y, _: platform.ops.sum(y))
            schedule.step(toy.tensor(np.ones((16, 3)), device))
            assert max(live for live, _ in counts) == schedule.plan.peak_in_flight[hp.get_rank()]
            assert name == "gpipe" or max(map(max, counts)) <= 3
            assert not graphs
    finally:
        gc.enable()
