"""The split backward defers weight gradients, repeats no work, and frees what it holds."""

import gc
import weakref

import numpy as np
import pytest

import hyper_parallel as hp
from tests.pipeline import toy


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
        toy.assert_close(grad, wanted)
    return first, log[len(first) :]


@pytest.mark.ranks(1)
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


@pytest.mark.ranks(1, backends=("torch",))
def test_torch_runs_each_matrix_product_in_its_own_half(platform, device):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    log = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default:
                log.append("mm")
            return func(*args, **kwargs or {})

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, grad):
            return tuple(grad * t if need else None for t, need in zip(ctx.saved_tensors[::-1], ctx.needs_input_grad))

    w, b, c = weights = toy.trainable(toy.module(None, device, w=(3, 3), b=(3,), c=(3, 3)))

    def function(x):
        for _ in range(3):
            x = torch.addmm(b, x, w).tanh()
        x = Scale.apply(x, c)
        x[0] *= b  # an in-place op on a view has a node of its own kind
        return x.sum()

    with Products():
        assert split_backward(platform, device, function, weights, log) == (["mm"] * 3, ["mm"] * 3)


@pytest.mark.ranks(1, backends=("mindspore",))
def test_mindspore_leaves_each_matrix_product_to_its_own_half(platform, device):
    from mindspore.common._grad_function import _Function

    class Scale(_Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, grad):
            return tuple(grad * t if need else None for t, need in zip(ctx.saved_tensors[::-1], ctx.needs_input_grad))

    log, weights = [], toy.trainable(toy.module(None, device, w=(3, 3), c=(3, 3)))

    def function(x):
        x = platform.ops.linear(x, weights[0])
        x._grad_node.register_hook(lambda made, _: log.append([grad is not None for grad in made[:2]]))
        return platform.ops.sum(Scale.apply(x, weights[1]))

    assert split_backward(platform, device, function, weights, log) == ([[True, False]], [[False, True]])


@pytest.mark.ranks(2)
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
