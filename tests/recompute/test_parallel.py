"""Recompute around collectives and sharded modules."""

import numpy as np
import pytest

import hyper_parallel as hp
from tests.recompute.nets import assert_same, linear, module, stack, tanh, train


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["full", "selective"])
def test_ranks_that_save_different_tensors_run_the_same_collectives(platform, mode):
    """Rank 0 saves a tensor after the last collective, and rank 1 saves none after the first."""
    group, rank = platform.comm.group(None, "cpu"), hp.get_rank()

    def lopsided(runs, middle):
        def forward(self, x):
            runs["block"] += 1
            gathered = platform.differentiable_all_gather_concat(tanh(self.up(x)), group, 2, 0)
            summed = platform.differentiable_reduce_scatter(gathered + rank, group)
            return tanh(summed) if rank == 0 else summed + 1

        return module(forward, up=linear())

    (plain, _), (model, runs) = stack(make=lopsided), stack(make=lopsided)
    assert_same(train(hp.apply_activation_checkpointing(model, mode)), train(plain))
    assert runs["block"] == 18


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("mode", ["full", "selective"])
def test_with_fully_shard_in_any_order_and_nesting(platform, mode, size):
    def share(model, x):
        return (model(x * (1 + hp.get_rank())) ** 2).mean()

    def whole(model, x):
        return sum((model(x * (1 + rank)) ** 2).mean() for rank in range(size)) / size

    def recompute(model):
        hp.apply_activation_checkpointing(model, mode, swap_inputs=True)

    def shard_blocks(model):
        for block in model.layers:
            hp.fully_shard(block)

    def shard_linears(model):
        for block in model.layers:
            hp.fully_shard(block.up)
            hp.fully_shard(block.down)

    def recompute_root(model):
        hp.checkpoint_wrapper(model, selective=mode == "selective")

    expected = train(stack()[0], whole)
    losses = [result.pop("loss") for result in expected]
    for plan in (
        (recompute, shard_blocks, hp.fully_shard),
        (shard_blocks, hp.fully_shard, recompute),
        (recompute, shard_linears, hp.fully_shard),
        (recompute, hp.fully_shard),
        (shard_blocks, recompute_root, hp.fully_shard),
    ):
        model, runs = stack()
        for apply in plan:
            apply(model)
        found = train(model, share)
        own = platform.memory.from_numpy(np.array([result.pop("loss") for result in found]), "cpu")
        mean = platform.differentiable_all_reduce(own, platform.comm.group(None, "cpu"), "avg")
        np.testing.assert_allclose(platform.memory.to_numpy(mean), losses, rtol=1e-4)
        assert_same(found, expected, 1e-4)
        assert runs["block"] == 18


@pytest.mark.ranks(1, backends=("torch",))
@pytest.mark.parametrize("inside", [True, False])
def test_with_torch_compile(inside):
    import torch

    model, _ = stack()
    for index, block in enumerate(model.layers):
        if inside:
            model.layers[index] = hp.checkpoint_wrapper(torch.compile(block, backend="aot_eager"))
        else:
            hp.checkpoint_wrapper(block).compile(backend="aot_eager")
    found = [{name.replace("_orig_mod.", ""): value for name, value in result.items()} for result in train(model)]
    assert_same(found, train(stack()[0]))
