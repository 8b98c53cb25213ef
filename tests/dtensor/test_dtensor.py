import copy
import pickle

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import Partial, Replicate, Shard
from hyper_parallel.dtensor.layout import Layout, set_layout


def counting(platform, device, *shape):
    array = np.arange(1, np.prod(shape, dtype=int) + 1, dtype=np.float32).reshape(shape)
    return array, platform.memory.from_numpy(array, device)


def stored(platform, layout, whole):
    """A parameter as fully_shard leaves it, with a row of padding."""
    part = layout.cut(whole)
    data = platform.memory.zeros((part.shape[0] + 1, *part.shape[1:]), "float32", platform.memory.device_of(whole))
    if layout.local_count:
        platform.memory.write(data, part)
    parameter = platform.modules.new_parameter(data)
    set_layout(parameter, layout)
    return parameter


@pytest.mark.ranks(6)
def test_a_parameter_cut_twice_is_a_dtensor_like_any_other(platform, device):
    mesh = hp.init_device_mesh(device, (2, 3), mesh_dim_names=("dp", "tp"))
    to_numpy = platform.memory.to_numpy
    for shape, dim, ranges in [
        ((7, 4), 0, None),
        ((1, 4), 1, None),
        ((4, 3), 0, [range(2), range(2, 3), range(3, 4)]),
        ((4, 3), 0, [range(3), range(3), range(3, 4)]),
    ]:
        array, whole = counting(platform, device, *shape)
        layout = Layout(shape).split(mesh["tp"], dim, ranges).split(mesh["dp"], 0)
        parameter = stored(platform, layout, whole)
        np.testing.assert_array_equal(to_numpy(hp.full_tensor(parameter)), array)
        np.testing.assert_array_equal(to_numpy(hp.full_tensor(parameter * 2, like=parameter)), 2 * array)

        x = hp.DTensor(layout.cut(whole), layout)
        assert (x.device_mesh, x.placements, x.dtype) == (mesh["tp", "dp"], (Shard(dim), Shard(0)), whole.dtype)
        for target in ([Shard(dim), Shard(0)], [Shard(1), Shard(0)], [Replicate(), Shard(1)], [Partial(), Shard(0)]):
            moved, expected = x.redistribute(placements=target), hp.distribute_tensor(whole, x.device_mesh, target)
            np.testing.assert_array_equal(to_numpy(moved.full_tensor()), array)
            if Partial() not in target:
                np.testing.assert_array_equal(to_numpy(moved.to_local()), to_numpy(expected.to_local()))


@pytest.mark.ranks(1, 3)
def test_a_scalar_parameter_and_a_whole_that_is_a_copy(platform, device):
    memory = platform.memory
    mesh = hp.init_device_mesh(device, (hp.get_world_size(),))
    whole = memory.from_numpy(np.array(3, np.float32), device)
    layout = Layout(()).split(mesh, 0)
    assert memory.to_numpy(hp.full_tensor(stored(platform, layout, whole))).tolist() == 3
    moved = hp.DTensor(layout.cut(whole), layout).redistribute(mesh, [Replicate()])
    assert memory.to_numpy(moved.to_local()).tolist() == 3

    leaf = platform.modules.new_parameter(counting(platform, device, 2)[1])
    x = hp.DTensor.from_local(leaf, mesh)
    for other in (x.full_tensor(), copy.deepcopy(x).to_local(), hp.distribute_tensor(leaf, mesh).to_local()):
        memory.write(other, memory.zeros((2,), "float32", device))
        assert memory.to_numpy(leaf).tolist() == [1, 2]


@pytest.mark.ranks(3)
def test_one_rank_s_values_are_distributed_and_parts_may_have_any_lengths(platform, device):
    memory, rank = platform.memory, hp.get_rank()
    mesh = hp.init_device_mesh(device, (3,))
    array, whole = counting(platform, device, 4, 2)
    own = whole * (rank + 1.0)
    for x, factor in [
        (hp.distribute_tensor(own, mesh, [Shard(0)]), 1),
        (hp.distribute_tensor(own, mesh, [Shard(-1)], src_data_rank=2), 3),
        (hp.distribute_tensor(own, mesh, [Partial()]), 1),
        (hp.DTensor.from_local(own, mesh, run_check=True), 1),
        (hp.DTensor.from_local(memory.from_numpy(np.split(array, [1, 1])[rank], device), mesh, [Shard(0)]), 1),
    ]:
        np.testing.assert_array_equal(memory.to_numpy(x.full_tensor()), factor * array)


@pytest.mark.ranks(1, 3)
def test_local_map_gives_the_gradients_of_one_process(platform, device):
    memory = platform.memory
    mesh = hp.init_device_mesh(device, (hp.get_world_size(),))
    (a, left), (b, right) = counting(platform, device, 5, 5), counting(platform, device, 5, 3)
    leaves = [platform.modules.new_parameter(tensor) for tensor in (left, right)]
    for placements, result in [
        (([Shard(0)], [Replicate()]), [Shard(0)]),
        (([Replicate()], [Shard(1)]), [Shard(1)]),
        (([Shard(1)], [Shard(0)]), [Partial()]),
        (([Replicate()], [Replicate()]), [Replicate()]),
    ]:
        product = hp.local_map(lambda x, y: x @ y, result, placements, redistribute_inputs=True)

        def loss(product=product):
            return (
                product(*[hp.distribute_tensor(leaf, mesh, [Shard(0)]) for leaf in leaves]).full_tensor() ** 2
            ).sum()

        value, grads = platform.autograd.value_and_grad(loss, leaves)
        np.testing.assert_allclose(float(value), ((a @ b) ** 2).sum(), rtol=1e-5)
        np.testing.assert_allclose(memory.to_numpy(grads[0]), 2 * a @ b @ b.T, rtol=1e-5)
        np.testing.assert_allclose(memory.to_numpy(grads[1]), 2 * a.T @ a @ b, rtol=1e-5)

    doubled, note = hp.local_map(out_placements=([Shard(0)], None))(lambda x, text: (x * 2, text))(
        hp.distribute_tensor(left, mesh, [Shard(0)]), "kept"
    )
    assert note == "kept"
    np.testing.assert_array_equal(memory.to_numpy(doubled.full_tensor()), 2 * a)


@pytest.mark.ranks(2)
def test_calls_that_torch_s_users_make_work(platform, device):
    leaf = platform.modules.new_parameter(counting(platform, device, 2, 3)[1])

    def loss():
        x = hp.DTensor.from_local(leaf, hp.init_device_mesh(device, (2,)), [Shard(0)], shape=(4, 3), stride=(3, 1))
        assert (x.size(), x.size(-1), x.detach().placements) == ((4, 3), 3, (Shard(0),))
        assert platform.memory.storage_key(x.clone().to_local()) != platform.memory.storage_key(leaf)
        return (x.clone().full_tensor() * x.detach().full_tensor()).sum()

    (grad,) = platform.autograd.value_and_grad(loss, [leaf])[1]
    np.testing.assert_allclose(platform.memory.to_numpy(grad), platform.memory.to_numpy(leaf))


@pytest.mark.ranks(2)
def test_misuse_is_refused_by_name(platform, device):
    mesh = hp.init_device_mesh(device, (2,))
    _, whole = counting(platform, device, 4, 2)
    x, term = hp.distribute_tensor(whole, mesh, [Shard(0)]), hp.DTensor.from_local(whole, mesh, [Partial()])
    _, uneven = counting(platform, device, 2, 1 + hp.get_rank())
    integers = platform.ops.cast(whole, "int64")
    for error, message, action in [
        (TypeError, "local_map", lambda: x + x),
        (TypeError, "local_map", lambda: 2 * x),
        (TypeError, "local_map", lambda: float(term)),
        (TypeError, "local_map", lambda: np.asarray(term)),
        (AttributeError, "local_map", lambda: x.sum()),
        (TypeError, "cannot be pickled", lambda: pickle.dumps(x)),
        (ValueError, "only terms", lambda: term.layout),
        (ValueError, "one term of it", lambda: hp.local_map(abs, [Replicate()])(term)),
        (ValueError, "redistribute_inputs=True", lambda: hp.local_map(abs, [Shard(1)], ([Shard(1)],))(x)),
        (ValueError, "placements for each tensor", lambda: hp.local_map(abs, None)(x)),
        (TypeError, "positional argument of its own", lambda: hp.local_map(abs, None)([x])),
        (ValueError, "list of 1 placements", lambda: x.redistribute(mesh, [Shard(0), Shard(1)])),
        (ValueError, "out of range", lambda: x.redistribute(mesh, [Shard(2)])),
        (TypeError, "A placement is", lambda: x.redistribute(mesh, ["replicate"])),
        (ValueError, "cannot move to", lambda: x.redistribute(hp.DeviceMesh(device, [1, 0]), [Shard(0)])),
        (TypeError, "no integer", lambda: hp.DTensor.from_local(integers, mesh, [Partial("avg")])),
        (ValueError, "not by 'product'", lambda: Partial("product")),
        (ValueError, "may differ only in dim 0", lambda: hp.DTensor.from_local(uneven, mesh, [Shard(0)])),
        (ValueError, "all ranks hold one shape", lambda: hp.DTensor.from_local(uneven, mesh)),
        (ValueError, "torch.chunk", lambda: hp.DTensor.from_local(whole, mesh, [Shard(0)], shape=(4, 2))),
        (TypeError, "plain tensor", lambda: hp.distribute_tensor(x, mesh)),
        (ValueError, "as `like`", lambda: hp.full_tensor(uneven[:1], like=stored(platform, x.layout, whole))),
    ]:
        with pytest.raises(error, match=message):
            action()


@pytest.mark.ranks(4)
def test_the_picture_shows_each_rank_s_block(platform, device):
    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    _, whole = counting(platform, device, 5, 4)
    assert hp.visualize_sharding(hp.distribute_tensor(whole, mesh, [Shard(0), Shard(1)])).splitlines() == [
        "shape (5, 4), Shard(dim=0) over dp, Shard(dim=1) over tp",
        "      0:2      2:4",
        "    +--------+--------+",
        "0:3 | rank 0 | rank 1 |",
        "    +--------+--------+",
        "3:5 | rank 2 | rank 3 |",
        "    +--------+--------+",
    ]
    picture = hp.visualize_sharding(hp.distribute_tensor(whole[:1], mesh, [Partial(), Shard(0)]))
    assert all(text in picture for text in ("| ranks 0, 2 |", "nothing on ranks 1, 3", "hold terms"))
    layout = Layout((5, 4)).replicated(mesh.flatten())
    assert "| ranks 0-3 |" in hp.visualize_sharding(stored(platform, layout, whole))
