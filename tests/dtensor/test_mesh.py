import numpy as np
import pytest

import hyper_parallel as hp


def ranks_seen(platform, mesh):
    mine = platform.memory.from_numpy(np.array([hp.get_rank()], np.float32), mesh.device_type)
    gathered = platform.differentiable_all_gather_concat(mine, mesh.get_group(), mesh.size(), 0)
    return platform.memory.to_numpy(gathered).tolist()


@pytest.mark.ranks(6)
def test_slices_and_flattened_meshes_hold_the_ranks_around_this_one(platform, device):
    mesh = hp.init_device_mesh(device, (2, 1, 3), mesh_dim_names=("dp", "cp", "tp"))
    row, column = divmod(hp.get_rank(), 3)
    assert mesh.get_coordinate() == (row, 0, column)
    assert (mesh.size(), mesh.size("tp"), mesh.get_local_rank("tp")) == (6, 3, column)
    assert ranks_seen(platform, mesh["tp"]) == [3 * row, 3 * row + 1, 3 * row + 2]
    assert ranks_seen(platform, mesh["cp"]) == [hp.get_rank()]
    assert ranks_seen(platform, mesh["dp", "cp"].flatten()) == [column, 3 + column]
    assert ranks_seen(platform, mesh["tp", "dp"].flatten("turned")) == [0, 3, 1, 4, 2, 5]
    assert mesh["turned"] == mesh["tp", "dp"].flatten("turned")
    assert mesh["dp_cp", "tp"].mesh.tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ValueError, match="overlap"):
        mesh["dp_cp", "dp"]
    with pytest.raises(ValueError, match="already has another dimension named 'tp'"):
        mesh["dp", "cp"].flatten("tp")


@pytest.mark.ranks(2)
def test_a_bad_mesh_is_refused_by_name(device):
    with pytest.raises(ValueError, match=r"shape \(2, 2\) needs 4 ranks, but there are 2"):
        hp.init_device_mesh(device, (2, 2))
    with pytest.raises(ValueError, match="tuple of positive whole numbers"):
        hp.init_device_mesh(device, 2)
    with pytest.raises(ValueError, match="2 different names"):
        hp.init_device_mesh(device, (1, 2), mesh_dim_names=("dp", "dp"))
    with pytest.raises(ValueError, match="Unknown device type 'gpu'"):
        hp.init_device_mesh("gpu", (2,))
    with pytest.raises(ValueError, match="each rank once"):
        hp.DeviceMesh(device, [0, 0])
    mesh = hp.init_device_mesh(device, (1, 2), mesh_dim_names=("dp", "tp"))
    with pytest.raises(KeyError, match="no dimension named 'pp'"):
        mesh["pp"]
    with pytest.raises(ValueError, match="Name one of the 2 dimensions"):
        mesh.get_group()


@pytest.mark.ranks(4)
def test_meshes_are_made_from_groups_and_from_other_meshes(platform, device):
    mesh = hp.DeviceMesh(device, [[2, 0], [3, 1]], mesh_dim_names=("dp", "tp"))
    assert hp.DeviceMesh.from_group(mesh.get_group("tp"), device, mesh_dim_names=("tp",)) == mesh["tp"]
    assert hp.DeviceMesh.from_group(mesh.get_all_groups(), device, mesh.mesh, mesh_dim_names=("dp", "tp")) == mesh
    with pytest.raises(ValueError, match="one group for each dimension, in their order"):
        hp.DeviceMesh.from_group(mesh.get_all_groups()[::-1], device, mesh.mesh)
    with pytest.raises(ValueError, match="needs `mesh`"):
        hp.DeviceMesh.from_group(mesh.get_all_groups(), device)
    with pytest.raises(TypeError, match="is not a group"):
        hp.DeviceMesh.from_group("tp", device)

    flat = mesh._flatten(mesh_dim_name="all")
    assert mesh.get_local_rank("all") == [2, 0, 3, 1].index(hp.get_rank())
    cut = flat._unflatten(0, (2, 2), ("dp", "tp"))
    assert cut == mesh == hp.DeviceMesh._concatenate([cut["dp"], cut["tp"]])

    whole = platform.memory.zeros((4, 4), "float32", device)
    with mesh["dp"]:
        with mesh["tp"]:
            assert hp.distribute_tensor(whole, placements=[hp.Shard(0)]).device_mesh == mesh["tp"]
        assert hp.DTensor.from_local(whole).device_mesh == mesh["dp"]
    with pytest.raises(TypeError, match="inside `with mesh:`"):
        hp.distribute_tensor(whole)
