"""Habits from when every operation on a shard was local: sums over ranks by hand, and a shard's shape."""

import copy
import os
import pickle
import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *


def totals(weights):
    with no_grad():
        squares = sum(p.norm() ** 2 for p in weights)
        stack = framework().stack if is_torch() else framework().ops.stack
        return [squares, stack([p.sum() for p in weights]) * 0.5, weights[0].norm(1).reshape(1) + weights[2].sum()]


def weights_of(model):
    return list(parameters_of(model).values())


@pytest.mark.ranks(1, 3, links=("default", "simulated"))
def test_a_sum_over_ranks_counts_each_element_once(platform, device, size):
    twins, mesh = Twins(), hp.init_device_mesh(device, (size,))
    shards, expected = weights_of(twins.sharded), totals(weights_of(twins.plain))
    for summed in (
        lambda x: hp.DTensor.from_local(x, mesh, [hp.Partial()]).full_tensor(),
        lambda x: hp.DTensor.from_local(x.reshape((1, *x.shape)), mesh, [hp.Shard(0)]).full_tensor().sum(0),
        lambda x: platform.differentiable_all_reduce(x, mesh.get_group()),
        lambda x: mesh.get_group().all_reduce([x], "summing by hand")()[0],
    ):
        for total, whole in zip(totals(shards), expected):
            close(total, whole)
            with warnings.catch_warnings(record=True, action="always") as seen:
                close(summed(total), whole)
            assert any("already that of the whole" in str(each.message) for each in seen) == (size > 1)
        with no_grad(), warnings.catch_warnings(action="ignore"):  # no sum of terms, so it may be meant for a mean
            mixed = shards[0].norm() + tensor(hp.get_rank())
            close(summed(mixed) / size, twins.plain.a.up.weight.norm() + (size - 1) / 2)
            close(summed((shards[0] * shards[0]).sum()), twins.plain.a.up.weight.norm() ** 2)


@pytest.mark.ranks(2, backends=("torch",), fresh=True)
def test_torch_s_own_all_reduce_counts_each_element_once(tmp_path):
    import torch
    from torch import distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=hp.get_rank(), world_size=2)
    twins = Twins()

    def sums(model):
        squares, table = torch.zeros(()), torch.zeros(2)
        for p in model.parameters():
            squares += p.detach().float().norm().pow(2)
            table[1] += torch.count_nonzero(p)
        return [squares, table, torch.nn.utils.get_total_norm(model.parameters(), foreach=True).square()]

    for group in (None, hp.init_device_mesh("cpu", (2,)).get_group()):
        for total, whole in zip(sums(twins.sharded), sums(twins.plain)):
            with pytest.warns(UserWarning, match="already that of the whole"):
                distributed.all_reduce(total, group=group, async_op=True).wait()
            close(total, whole)
    with pytest.warns(UserWarning, match="It counts for every rank"):
        distributed.all_gather([torch.zeros(()), torch.zeros(())], sums(twins.sharded)[0])


@pytest.mark.ranks(2)
def test_a_total_that_leaves_as_a_number_warns_where_the_program_sums_over_ranks():
    weight = Twins().sharded.a.up.weight
    with pytest.warns(UserWarning, match="If this program sums it over the ranks"):
        number = weight.sum().item()
    hp.get_platform().differentiable_all_reduce(tensor(number), None)


@pytest.mark.ranks(2)
def test_a_total_is_otherwise_an_ordinary_tensor():
    twins = Twins()
    with warnings.catch_warnings(action="error", category=UserWarning), no_grad():
        found, expected = (model.a.up.weight.norm() for model in (twins.sharded, twins.plain))
        assert f"{found} {found.item()} {bool(found > 0)}" == f"{expected} {expected.item()} True"
        close(pickle.loads(pickle.dumps(found)), expected)
        for model, norm in ((twins.sharded, found), (twins.plain, expected)):
            weight = model.a.up.weight
            weight.div_(norm) if is_torch() else framework().ops.assign(weight, weight / norm)
    twins.check_weights()


@pytest.mark.ranks(2)
def test_values_drawn_in_a_shard_s_shape_are_noticed():
    weight, space = Twins().sharded.a.up.weight, framework() if is_torch() else framework().ops
    (framework().manual_seed if is_torch() else framework().set_seed)(0)
    with no_grad():
        for draw in (space.randn, lambda shape: tensor(np.random.rand(*shape))):
            with pytest.warns(UserWarning, match="repeat each other's rows"):
                weight + draw(tuple(weight.shape)) * 0.1
        with warnings.catch_warnings(action="error", category=UserWarning):
            weight + space.ones(weight.shape)
            weight + space.randn_like(weight, dtype=weight.dtype)


@pytest.mark.ranks(2)
def test_rows_counted_by_a_shard_s_length_are_noticed():
    weight = Twins().sharded.a.up.weight
    with warnings.catch_warnings(action="error", category=UserWarning), no_grad():
        weight[weight.shape[0] - 1], weight[-1], weight[0], weight[1:]
    for rows in (lambda: range(weight.shape[0]), lambda: [slice(len(weight) - 2, None)]):
        with pytest.warns(UserWarning, match="with 5 rows, but its `len`"), no_grad():
            for row in rows():
                weight[row] = 0


@pytest.mark.ranks(2)
def test_copies_of_shards_load_as_a_state_dict():
    twins = Twins()
    best = {name: copy.deepcopy(p) for name, p in parameters_of(twins.sharded).items()}
    sgd_step(twins.sharded, gradients(twins.sharded, lambda model: energy(model(batch(0))))[1])
    twins.sharded.load_state_dict(best)
    twins.check_weights()


def squares_of(model):
    return sum((p.grad**2).sum() for p in model.parameters())


@pytest.mark.ranks(2, backends=("torch",))
def test_a_gradient_has_norms_by_row_and_a_rank_s_term_of_it_warns():
    import torch

    plain, sharded = (torch.manual_seed(0) and torch.nn.Linear(5, 7) for _ in range(2))
    for model in plain, hp.fully_shard(sharded):
        model(torch.arange(5.0)).square().sum().backward()
    for dim in 0, 1:
        close(sharded.weight.grad.norm(dim=dim), plain.weight.grad.norm(dim=dim))
    with pytest.raises(RuntimeError, match="only norms of positive order"):
        (sharded.weight.grad * 2).norm(dim=0)
    with pytest.warns(UserWarning, match="covers only this rank's part of a gradient"):
        squares_of(sharded)

    def by_hand():
        return hp.DTensor.from_local(squares_of(sharded), hp.init_device_mesh("cpu", (2,)), [hp.Partial()])

    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(by_hand().full_tensor(), squares_of(plain))
