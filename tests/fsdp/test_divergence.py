"""Ranks that part ways are all told where."""

import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *


def experts(second_width):
    def forward(self, x, choice):
        return (self.first, self.second)[choice](x)

    return net(forward, first=block(), second=block(second_width), gain=parameter(1))


@pytest.mark.ranks(3, links=ALL_LINKS, fresh=True)
@pytest.mark.parametrize("second_width", [5, 9])
def test_ranks_that_enter_different_units(second_width):
    twins = Twins(lambda: experts(second_width), ("first", "second"))
    twins.train(lambda model, x, rank: energy(model(x, 0)), steps=2)  # so that prefetching is under way
    with pytest.raises(
        hp.RankDivergenceError, match=r"rank [01] is gathering 'first' but rank 2 is gathering 'second'"
    ):
        gradients(twins.sharded, lambda model: energy(model(batch(0), hp.get_rank() // 2)))


@pytest.mark.ranks(2, links=LINKS, fresh=True)
def test_one_rank_runs_a_forward_more():
    twins = Twins()
    with pytest.raises(hp.RankDivergenceError, match=r"rank 0 is .* but rank 1 is "):
        if hp.get_rank():
            with no_grad():
                twins.sharded(batch(0))
        twins.train()


@pytest.mark.ranks(2, links=LINKS, fresh=True)
def test_ranks_that_froze_different_weights():
    twins = Twins()
    freeze(twins.sharded.a.down if hp.get_rank() else twins.sharded.a.up)
    with pytest.raises(hp.RankDivergenceError, match="'a'"):
        gradients(twins.sharded, lambda model: energy(model(batch(0))))


@pytest.mark.ranks(2, links=LINKS, fresh=True)
def test_ranks_that_froze_different_weights_of_one_size():
    twins = Twins(lambda: net(lambda self, x: self.a(self.b(x)), a=linear(), b=linear()), [])
    freeze(twins.sharded.a if hp.get_rank() else twins.sharded.b)
    with pytest.raises(hp.RankDivergenceError, match="reducing the gradients"):
        for _ in range(10_000):  # on a device, the verdict comes by a side channel while training goes on
            gradients(twins.sharded, lambda model: energy(model(batch(0))))


@pytest.mark.ranks(2, fresh=True)
def test_ranks_that_built_different_models():
    with pytest.raises(hp.RankDivergenceError, match=r"up\.weight"):
        hp.fully_shard(block(5 + hp.get_rank()))


@pytest.mark.ranks(2, links=("default", "gloo"), joined=False)
def test_a_rank_that_never_arrives_is_named(link, tmp_path):
    import time

    hp.init_process_group(transport=None if link == "default" else link, timeout=3)
    model, told = hp.fully_shard(block()), tmp_path / "told"
    if hp.get_rank() == 0:
        with pytest.raises(hp.RankTimeoutError, match=r"(?s)(?=.*gathering 'Net')(?=.*rank 1)"):
            model(batch(0))
        told.touch()
    for _ in range(600):
        if not told.exists():
            time.sleep(0.1)
