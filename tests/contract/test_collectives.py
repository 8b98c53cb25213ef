"""The four differentiable collectives: their values, their gradients, and what they hand to the group."""

import numpy as np
import pytest

import hyper_parallel as hp

from .support import NOT_CONTIGUOUS, assert_equal, blaming, covers, leaf, noise, on_every_link, require, verifies


class Witness:
    """A real group that also keeps the tensors it is given."""

    def __init__(self, group):
        self._group, self.given = group, []

    def __getattr__(self, name):
        def call(tensors, *args, **kwargs):
            self.given += tensors if isinstance(tensors, list) else [tensors]
            return member(tensors, *args, **kwargs)

        member = getattr(self._group, name)
        return call if callable(member) else member


def collectives(platform, group):
    """Each as (name, the call on this rank, the same in numpy from all inputs to all outputs, the input shapes)."""
    size, ranks = group.size, list(group.ranks)
    shapes = [(2 * size, 3 * size)] * size
    for dim in (0, 1, -1):
        yield (
            f"all_gather on dim {dim}",
            lambda x, dim=dim: platform.differentiable_all_gather_concat(x, group, size, dim),
            lambda xs, dim=dim: [np.concatenate(xs, dim)] * size,
            shapes,
        )
    for dim, op in ((0, "sum"), (1, "avg")):
        scale = 1 / size if op == "avg" else 1
        yield (
            f"all_gather on dim {dim} by rank_list",
            lambda x, dim=dim: platform.differentiable_all_gather_concat(x, group, size, dim, [*ranks[1:], ranks[0]]),
            lambda xs, dim=dim: [np.concatenate([*xs[1:], xs[0]], dim)] * size,
            shapes,
        )
        yield (
            f"all_reduce {op}",
            lambda x, op=op: platform.differentiable_all_reduce(x, group, op),
            lambda xs, scale=scale: [sum(xs) * scale] * size,
            shapes,
        )
        yield (
            f"reduce_scatter {op} on dim {dim}",
            lambda x, dim=dim, op=op: platform.differentiable_reduce_scatter(x, group, dim, op),
            lambda xs, dim=dim, scale=scale: np.split(sum(xs) * scale, size, dim),
            shapes,
        )
    for split, join in ((0, 0), (0, 1), (1, 0)):
        yield (
            f"all_to_all from dim {split} to {join}",
            lambda x, split=split, join=join: platform.differentiable_all_to_all(x, group, split, join),
            lambda xs, split=split, join=join: [
                np.concatenate(parts, join) for parts in zip(*[np.split(x, size, split) for x in xs])
            ],
            shapes,
        )
    counts = np.array([[(i + 2 * j + 2) % 3 for j in range(size)] for i in range(size)])
    sizes = {"input_split_sizes": counts[group.index].tolist(), "output_split_sizes": counts[:, group.index].tolist()}
    yield (
        "uneven all_to_all",
        lambda x: platform.differentiable_all_to_all(x, group, **sizes),
        lambda xs: [np.concatenate(p) for p in zip(*[np.split(x, n.cumsum()[:-1]) for x, n in zip(xs, counts)])],
        [(rows, 2) for rows in counts.sum(1)],
    )


def adjoint(reference, shapes, cotangents, index):
    """One rank's gradient, from the linear map's answer to each unit input."""
    grad = np.zeros(shapes[index])
    for position in np.ndindex(*shapes[index]):
        inputs = [np.zeros(shape) for shape in shapes]
        inputs[index][position] = 1
        grad[position] = sum((output * cotangent).sum() for output, cotangent in zip(reference(inputs), cotangents))
    return grad


def check_gradients(platform, device, group, contract, *, swap_axes):
    memory, ops = platform.memory, platform.ops
    for _, call, reference, shapes in collectives(platform, group):
        inputs = [noise(rank, shape=shape) for rank, shape in enumerate(shapes)]
        cotangents = [noise(rank, 1, shape=output.shape) for rank, output in enumerate(reference(inputs))]
        x, own, outputs = leaf(platform, inputs[group.index], device), cotangents[group.index], []

        def loss(call=call, x=x, own=own, outputs=outputs):
            outputs.append(call(x))
            # An axis swap, then a weighted sum: a plain sum gives some frameworks a contiguous gradient.
            output = ops.transpose(outputs[0], 0, 1) if swap_axes else outputs[0]
            return ops.sum(output * memory.from_numpy(own.T if swap_axes else own, device))

        _, (grad,) = platform.autograd.value_and_grad(loss, [x])
        assert_equal(platform, outputs[0], reference(inputs)[group.index], "layout.rank-order", 1e-5)
        assert_equal(platform, grad, adjoint(reference, shapes, cotangents, group.index), contract, 1e-5)
        assert_equal(platform, x, inputs[group.index], "layout.no-alias")
        require(platform.autograd.requires_grad(x), "autograd.keeps-requires-grad", "the input was frozen")


def rotated_group(platform, device):
    return platform.comm.group(np.roll(np.arange(hp.get_world_size()), 1).tolist(), device)


@covers(
    "platform.differentiable_all_gather_concat",
    "platform.differentiable_all_reduce",
    "platform.differentiable_reduce_scatter",
    "platform.differentiable_all_to_all",
)
@verifies("autograd.adjoint", "layout.rank-order")
@on_every_link
def test_backward_is_the_adjoint(platform, device):
    check_gradients(platform, device, rotated_group(platform, device), "autograd.adjoint", swap_axes=False)


@verifies("layout.backward-contiguous")
@on_every_link
def test_a_strided_gradient_reaches_the_group_contiguous(platform, device):
    contract, group = "layout.backward-contiguous", Witness(platform.comm.group(None, device))
    with blaming(contract, NOT_CONTIGUOUS):
        check_gradients(platform, device, group, contract, swap_axes=True)
    require(group.given and all(map(platform.memory.is_contiguous, group.given)), contract, "the group got a view")


@verifies("layout.forward-contiguous")
@on_every_link
def test_a_strided_input_reaches_the_group_contiguous(platform, device):
    contract, group = "layout.forward-contiguous", Witness(platform.comm.group(None, device))
    for _, call, reference, shapes in collectives(platform, group):
        inputs = [noise(rank, shape=shape) for rank, shape in enumerate(shapes)]
        strided = platform.ops.transpose(platform.memory.from_numpy(inputs[group.index].T, device), 0, 1)
        with blaming(contract, NOT_CONTIGUOUS):
            assert_equal(platform, call(strided), reference(inputs)[group.index], contract, 1e-5)
    require(all(map(platform.memory.is_contiguous, group.given)), contract, "the group got a view")


@verifies("layout.forward-contiguous")
@on_every_link
def test_a_contiguous_input_is_not_copied(platform, device):
    memory, group = platform.memory, Witness(platform.comm.group(None, device))
    for name, call, _, shapes in collectives(platform, group):
        if "reduce_scatter avg" in name or "from dim 1" in name:
            continue  # cutting along dim 1 has to move elements
        x = memory.from_numpy(noise(0, shape=shapes[group.index]), device)
        call(x)
        same = memory.storage_key(group.given[-1]) == memory.storage_key(x)
        require(same, "layout.forward-contiguous", f"{name} copied its input")


@verifies("layout.no-alias")
@on_every_link
def test_a_result_is_never_the_callers_memory(platform, device):
    memory, group = platform.memory, platform.comm.group(None, device)
    for _, call, _, shapes in collectives(platform, group):
        values = noise(0, shape=shapes[group.index])
        x = memory.from_numpy(values, device)
        result = call(platform.ops.cast(x, "float32"))
        memory.write(result, memory.zeros(tuple(result.shape), "float32", device))
        assert_equal(platform, x, values, "layout.no-alias")


@on_every_link
def test_bad_arguments_are_named(platform, device):
    size, x = hp.get_world_size(), platform.memory.zeros((2, 7), "float32", device)
    with pytest.raises(ValueError, match=f"the group has {size} ranks"):
        platform.differentiable_all_gather_concat(x, None, size + 1, 0)
    with pytest.raises(ValueError, match="concat_dim=2 is out of range"):
        platform.differentiable_all_gather_concat(x, None, size, 2)
    with pytest.raises(ValueError, match="must list each of the group's ranks"):
        platform.differentiable_all_gather_concat(x, None, size, 0, [9] * size)
    with pytest.raises(ValueError, match="no adjoint"):
        platform.differentiable_all_reduce(x, None, "max")
    with pytest.raises(TypeError, match="is not a group"):
        platform.differentiable_all_reduce(x, "dp")
    with pytest.raises(TypeError, match="Expected a tensor"):
        platform.differentiable_all_reduce(np.zeros(2), None)
    with pytest.raises(ValueError, match="Uneven parts need"):
        platform.differentiable_all_to_all(x, None, input_split_sizes=[2] * size)
    if size > 1:
        with pytest.raises(ValueError, match="does not divide"):
            platform.differentiable_reduce_scatter(x, None, 1)
