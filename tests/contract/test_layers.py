"""The framework's own layers, and custom ones that save tensors."""

import numpy as np

from tests.native import native

from .support import leaf, noise, on_one_rank

VALUES = noise(0, shape=(3, 4))


@on_one_rank
def test_facts_describe_the_frameworks_layers(platform):
    facts, make = platform.modules.facts, native(platform)
    linear = make.linear(4, 3)
    assert facts(linear).kind == "linear" and type(linear) is facts(linear).origin
    assert tuple(platform.modules.parameter_table(linear)[facts(linear).weight].shape) == (3, 4)
    assert (facts(make.dropout(0.25)).kind, facts(make.dropout(0.25)).rate) == ("dropout", 0.25)
    assert facts(make.norm(3)) is None


class Square:
    def forward(self, x):
        return x * x, [x * 2]

    def backward(self, grad, saved):
        return [grad * saved[0]]


@on_one_rank
def test_what_a_node_saves_passes_through_the_saved_tensor_hooks(platform, device):
    x, shapes = leaf(platform, VALUES, device), []

    def loss():
        with platform.autograd.swap_saved(lambda tensor: shapes.append(tuple(tensor.shape))):
            squares = platform.layers.apply_saving(Square(), [x])
        return platform.ops.sum(squares)

    (grad,) = platform.autograd.value_and_grad(loss, [x])[1]
    np.testing.assert_allclose(platform.memory.to_numpy(grad), 2 * VALUES, 1e-6)
    assert shapes == [(3, 4)]
