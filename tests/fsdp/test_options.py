"""FSDP2's placement function, hook and policy objects."""

import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *


@pytest.mark.ranks(1, 2, links=(*LINKS, "simulated"))
def test_shard_placement_fn(tmp_path):
    def largest(parameter):
        return hp.Shard(-1) if parameter.shape[-1] == 4 and parameter.ndim == 2 else None

    twins = Twins(shard_placement_fn=largest).train()
    assert tuple(twins.sharded.a.up.weight.shape) == (5, 4 // hp.get_world_size())
    hp.save_checkpoint(tmp_path / "step", twins.sharded)
    hp.load_checkpoint(tmp_path / "step", other := Twins(seed=3).sharded)
    twins.sharded = other
    twins.check_weights()
    for wrong in (hp.Shard(2), hp.Replicate(), hp.Shard(1))[: 1 + hp.get_world_size()]:
        with pytest.raises(ValueError, match=r"shard_placement_fn .* 'weight' of shape \(4, 5\)"):
            hp.fully_shard(linear(5, 4), shard_placement_fn=lambda parameter, wrong=wrong: wrong)


@pytest.mark.ranks(4, links=LINKS)
def test_an_all_reduce_hook_sums_over_replicas(device):
    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("replicate", "shard"))
    twins, memory = Twins(mesh=mesh["shard"]), hp.get_platform().memory

    def hook(flat):
        memory.write(flat, mesh.get_group("replicate").all_reduce([memory.copy(flat)], "summing")()[0] / 2)

    for module in (twins.sharded, twins.sharded.a, twins.sharded.b):
        module.set_all_reduce_hook(hook)
        module.set_force_sum_reduction_for_comms(True)
    twins.train()


@pytest.mark.ranks(2, backends=("torch",))
def test_torchs_own_policies():
    import torch
    from torch.distributed import fsdp, tensor

    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options = {"offload_policy": fsdp.CPUOffloadPolicy(), "shard_placement_fn": lambda p: tensor.Shard(0)}
    twins = Twins(mp_policy=policy, tolerance=0.05, **options).train(steps=1)
    with hp.gathered(twins.sharded):
        assert twins.sharded.a.up.weight.dtype == torch.bfloat16
    with pytest.raises(TypeError, match=r"mp_policy must be a hyper_parallel\.MixedPrecisionPolicy"):
        hp.fully_shard(linear(), mp_policy=fsdp.MixedPrecision())
