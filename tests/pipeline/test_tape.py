"""Each framework's matrix products fall in the right half of a split backward."""

import pytest

from hyper_parallel import custom_ops
from tests.contract.test_tape import split_backward
from tests.pipeline import toy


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

    custom_ops.unload()  # the C kernel is a custom node, which cannot be split
    log, weights = [], toy.trainable(toy.module(None, device, w=(3, 3), c=(3, 3)))

    def function(x):
        x = platform.ops.linear(x, weights[0])
        x._grad_node.register_hook(lambda made, _: log.append([grad is not None for grad in made[:2]]))
        return platform.ops.sum(Scale.apply(x, weights[1]))

    assert split_backward(platform, device, function, weights, log) == ([[True, False]], [[False, True]])
