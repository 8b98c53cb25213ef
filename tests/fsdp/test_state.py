"""State dicts of a sharded model."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *


def tied():
    model = net(lambda self, x: self.head(self.b(self.a(x))) * self.gain, a=linear(), b=block(), head=linear())
    model.head.weight, model.gain = model.a.weight, parameter()
    model.register_buffer("marks", tensor([1, 2]))
    return model


def other(shard=True):
    model = seeded(tied(), 5)
    return hp.fully_shard(model) if shard else model


@pytest.mark.ranks(1, 3, links=LINKS)
def test_a_state_dict_holds_dtensors_and_loads_into_another_wrapping():
    twins = Twins(tied).train(steps=1)
    state, whole = twins.sharded.state_dict(), twins.plain.state_dict()
    assert state.keys() == whole.keys()
    for name in state.keys() - {"marks"}:
        assert isinstance(state[name], hp.DTensor)
        close(state[name].full_tensor(), whole[name], name)
    for source in (state, whole):
        twins.sharded = other()
        before = list(parameters_of(twins.sharded).values())
        twins.sharded.load_state_dict(source)
        assert all(old is new for old, new in zip(before, parameters_of(twins.sharded).values()))
        twins.check_weights()
    twins.train()


@pytest.mark.ranks(1, 3, links=LINKS)
def test_a_full_state_dict_is_a_copy_that_loads_anywhere():
    twins = Twins(tied)
    state, before = hp.full_state_dict(twins.sharded), values(twins.plain.b.up.weight)
    twins.train()
    close(state["b.up.weight"], before, tolerance=0)
    twins.plain = other(shard=False)
    hp.load_full_state_dict(twins.plain, state)
    hp.load_full_state_dict(twins.sharded, {name: values(x).astype(np.float32) for name, x in state.items()})
    close(twins.plain.b.up.weight, before, tolerance=0)
    twins.train()


@pytest.mark.ranks(2)
def test_a_state_that_does_not_fit_is_listed_and_changes_nothing():
    twins = Twins(tied)
    state = hp.full_state_dict(other()) | {"a.bias": tensor([1]), "stray": tensor([1]), "b.up.bias": "text"}
    del state["gain"]
    with pytest.raises(ValueError, match=r"'gain' is missing; 'stray' is not.*shape \(1,\), not \(4,\).*is a str"):
        hp.load_full_state_dict(twins.sharded, state)
    twins.check_weights()
    with pytest.raises(RuntimeError, match=r"'a.bias': its shape is \(4,\)"):
        twins.sharded.load_state_dict(twins.plain.state_dict() | {"a.bias": tensor([1, 2])})


@pytest.mark.ranks(2)
def test_the_frameworks_own_saving_refuses_shards(tmp_path):
    model = Twins().sharded
    with pytest.raises(TypeError, match="full_state_dict"):
        pickle.dumps(model.state_dict())
    if is_torch():
        with pytest.raises(TypeError, match="full_state_dict"):
            framework().save(model.state_dict(), io.BytesIO())
        return
    listed = [{"name": p.name, "data": p.data} for p in model.get_parameters()]
    moments = list(framework().nn.Adam(model.trainable_params()).moment1)
    for saved in (model, model.parameters_dict(), model.trainable_params(), model.state_dict(), listed, moments):
        with pytest.raises(RuntimeError, match="full_state_dict"):
            framework().save_checkpoint(saved, str(tmp_path / f"{hp.get_rank()}.ckpt"))


@pytest.mark.ranks(2, backends=("torch",))
def test_torchs_distributed_checkpoint_refuses_shards(tmp_path):
    from torch.distributed import checkpoint

    with pytest.raises(checkpoint.CheckpointException, match="full_state_dict"):
        checkpoint.save(Twins().sharded.state_dict(), checkpoint_id=tmp_path / str(hp.get_rank()), no_dist=True)


@pytest.mark.ranks(3, backends=("mindspore",))
def test_load_param_into_net_takes_whole_values():
    twins = Twins()
    twins.plain = seeded(stack(), 3)
    framework().load_param_into_net(twins.sharded, twins.plain.parameters_dict())
    twins.train()


@pytest.mark.ranks(3, backends=("torch",), links=("gloo",))
def test_torchs_state_dict_tools_collect_and_load_wholes(tmp_path):
    import torch
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    def stepped(twins, optimizers):
        twins.expected(lambda model, rank: energy(model(batch(rank))))
        gradients(twins.sharded, lambda model: energy(model(batch(hp.get_rank()))))
        for optimizer in optimizers:
            optimizer.step()

    twins, options = Twins(), StateDictOptions(full_state_dict=True)
    plain, sharded = (torch.optim.AdamW(model.parameters()) for model in (twins.plain, twins.sharded))
    stepped(twins, (plain, sharded))
    (weights, state), expected = (
        get_state_dict(twins.sharded, sharded, options=options),
        get_state_dict(twins.plain, plain),
    )
    torch.testing.assert_close((weights, state["state"]), (expected[0], expected[1]["state"]))
    with pytest.raises(checkpoint.CheckpointException, match="would take this rank's shard for the whole"):
        checkpoint.save(sharded.state_dict()["state"], checkpoint_id=tmp_path / str(hp.get_rank()), no_dist=True)
    twins.sharded = Twins(seed=4).sharded
    sharded = torch.optim.AdamW(twins.sharded.parameters())
    set_state_dict(twins.sharded, sharded, model_state_dict=weights, optim_state_dict=state, options=options)
    stepped(twins, (plain, sharded))
    twins.check_weights()


@pytest.mark.ranks(3)
def test_a_copy_of_a_shard_is_pickled_whole():
    twins = Twins()
    for shard, whole in zip(parameters_of(twins.sharded).values(), parameters_of(twins.plain).values()):
        close(pickle.loads(pickle.dumps(shard.data)), whole)
        close(hp.full_tensor(copy.deepcopy(shard)), whole)


@pytest.mark.ranks(2, backends=("torch",))
def test_each_rank_can_keep_a_file_of_its_optimizer():
    import torch

    twins, file = Twins(), io.BytesIO()
    optimizer = torch.optim.AdamW(twins.sharded.parameters())
    gradients(twins.sharded, lambda model: energy(model(batch(0))))
    optimizer.step()
    torch.save(optimizer.state_dict(), file)
    for state in (torch.load(io.BytesIO(file.getvalue())), optimizer.state_dict()):
        other = torch.optim.AdamW(twins.sharded.parameters())
        other.load_state_dict(state)
        torch.testing.assert_close(*([own["exp_avg"] for own in each.state.values()] for each in (optimizer, other)))
    other.step()
    assert all(type(own["exp_avg"]) is torch.Tensor for own in other.state.values())


@pytest.mark.ranks(2, backends=("mindspore",))
def test_a_parameter_can_be_made_from_a_shards_values():
    weight = Twins().sharded.a.up.weight
    for source in (weight, weight.data, weight.data.copy()):
        close(framework().Parameter(source, name="average"), weight)


@pytest.mark.ranks(3, backends=("mindspore",))
def test_copying_shards_into_a_whole_net_and_loading_a_ranks_own_rows(tmp_path):
    twins, ms = Twins(), framework()
    assert "up.weight" in str(twins.sharded.trainable_params()) and "shape=(2, 4)" in f"{twins.sharded.a.up.weight}"
    teacher = seeded(stack(), 3)
    ms.load_param_into_net(teacher, twins.sharded.parameters_dict())
    close(teacher(batch(0)), twins.plain(batch(0)))
    rows = {p.name: ms.Parameter(p.asnumpy().copy(), p.name) for p in twins.sharded.get_parameters()}
    twins.sharded = Twins(seed=3).sharded
    ms.load_param_into_net(twins.sharded, rows)
    twins.train()
    with pytest.raises(RuntimeError, match="full_state_dict"):
        ms.save_checkpoint(teacher, str(tmp_path / "a.ckpt"), append_dict={"weight": twins.sharded.a.up.weight})


@pytest.mark.ranks(2, backends=("torch",))
def test_a_copy_of_a_shard_is_sent_as_the_part_and_not_saved_raw():
    from safetensors.torch import save

    weight = Twins().sharded.a.up.weight
    if hp.get_rank() == 0:
        assert pickle.loads(ForkingPickler.dumps(weight.detach().clone())).shape == (3, 4) and "tensor" in f"{weight}"
    with pytest.raises(TypeError, match="full_state_dict"):
        save({"weight": weight.detach()})
