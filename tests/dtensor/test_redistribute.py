"""Seeded random shapes, meshes and placements, against numpy."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import Partial, Replicate, Shard
from hyper_parallel.runtime.process_group import current_world

MESHES = {1: [(1,), (1, 1)], 3: [(3,), (1, 3)], 4: [(4,), (2, 2), (2, 1, 2)], 6: [(2, 3), (3, 2)], 8: [(2, 2, 2)]}


def part_of(whole, mesh, placements):
    for size, index, placement in zip(mesh.shape, mesh.get_coordinate(), placements):
        if isinstance(placement, Shard):
            step = -(-whole.shape[placement.dim] // size)
            whole = whole.take(np.arange(whole.shape[placement.dim])[index * step : (index + 1) * step], placement.dim)
    return whole


def random_placements(random, mesh, ndim):
    choices = [Replicate(), Partial(), Partial("avg"), *[Shard(dim) for dim in range(-ndim, ndim)]]
    return [choices[random.integers(len(choices))] for _ in range(mesh.ndim)]


def share(mesh, placements):
    return np.prod([1 / size for size, p in zip(mesh.shape, placements) if p == Partial("avg")])


@pytest.mark.ranks(1, 3, 4, 6, 8)
def test_redistribute_forward_and_backward(platform, device):
    memory, size = platform.memory, hp.get_world_size()
    random = np.random.default_rng(size)
    meshes = [hp.init_device_mesh(device, shape) for shape in MESHES[size]]
    meshes.append(hp.DeviceMesh(device, random.permutation(size).reshape(MESHES[size][-1])))
    for case in range(90 if size < 6 else 45):
        mesh = meshes[case % len(meshes)]
        shape = tuple(random.choice([0, 1, 2, 3, 5, 6, 7], random.integers(4), p=[0.04] + [0.16] * 6).tolist())
        source, target = (random_placements(random, mesh, len(shape)) for _ in range(2))
        label = f"{shape} on {mesh.shape}: {source} to {target}"

        terms = random.normal(size=(*[n if p.is_partial() else 1 for n, p in zip(mesh.shape, source)], *shape))
        whole = terms.sum(tuple(range(mesh.ndim))) * share(mesh, source)
        own = terms[tuple(i if p.is_partial() else 0 for i, p in zip(mesh.get_coordinate(), source))]
        local = memory.from_numpy(np.float32(part_of(own, mesh, source)), device)
        given = shape if case % 2 else None
        moved = hp.DTensor.from_local(local, mesh, source, shape=given).redistribute(mesh, target)
        assert moved.shape == shape, label
        np.testing.assert_allclose(memory.to_numpy(moved.full_tensor()), whole, atol=1e-5, err_msg=label)
        if not any(p.is_partial() for p in target):
            expected = part_of(whole, mesh, target)
            assert tuple(moved.to_local().shape) == expected.shape, label
            np.testing.assert_allclose(memory.to_numpy(moved.to_local()), expected, atol=1e-5, err_msg=label)

        weights = np.float32(random.normal(size=shape))
        if not weights.size:
            continue
        leaf = platform.modules.new_parameter(local)

        def loss(leaf=leaf, mesh=mesh, source=source, target=target, weights=weights):
            value = hp.DTensor.from_local(leaf, mesh, source).redistribute(mesh, target).full_tensor()
            return (value * memory.from_numpy(weights, device)).sum()

        _, (grad,) = platform.autograd.value_and_grad(loss, [leaf])
        expected = part_of(weights, mesh, source) * share(mesh, source)
        np.testing.assert_allclose(memory.to_numpy(grad), expected, atol=1e-5, err_msg=label)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("op", ["max", "min"])
def test_the_ranks_that_hold_an_extreme_share_its_gradient(platform, device, op):
    memory, rank = platform.memory, hp.get_rank()
    mesh = hp.init_device_mesh(device, (3,))
    terms = np.float32([[1, 5, 2, 7], [3, 5, 0, 7], [2, 1, 1, 7]])
    leaf = platform.modules.new_parameter(memory.from_numpy(terms[rank], device))
    best = getattr(terms, op)(0)
    for target in (Replicate(), Shard(0), Partial(), Partial("min"), Partial("max")):

        def loss(target=target):
            return hp.DTensor.from_local(leaf, mesh, [Partial(op)]).redistribute(mesh, [target]).full_tensor().sum()

        value, (grad,) = platform.autograd.value_and_grad(loss, [leaf])
        assert float(value) == best.sum()
        np.testing.assert_allclose(memory.to_numpy(grad), (terms[rank] == best) / (terms == best).sum(0), rtol=1e-6)


@pytest.mark.ranks(4)
def test_shard_to_shard_is_one_all_to_all(platform, device):
    mesh = hp.init_device_mesh(device, (4,), mesh_dim_names=("swapped",))
    x = hp.distribute_tensor(platform.memory.zeros((8, 12), "float32", device), mesh, [Shard(0)], src_data_rank=None)
    before = current_world().bytes_sent["swapped"]
    x.redistribute(mesh, [Shard(1)])
    assert current_world().bytes_sent["swapped"] - before == 3 * (2 * 3) * 4
