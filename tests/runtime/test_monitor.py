"""Ranks that disagree, stall or die are named, and nobody hangs."""

import os
import time

import pytest

import hyper_parallel as hp


def reduce(platform, count, doing):
    tensor = platform.memory.zeros((count,), "float32", "cpu")
    return platform.comm.group(None, "cpu").all_reduce([tensor], doing)()


@pytest.mark.ranks(2, 3, fresh=True)
def test_different_collectives_of_one_size_are_named(platform):
    with pytest.raises(hp.RankDivergenceError, match=r"rank \d is (left|right) but rank \d is (left|right)"):
        reduce(platform, 4, "right" if hp.get_rank() == 1 else "left")


@pytest.mark.ranks(2, fresh=True)
def test_different_sizes_are_named(platform):
    with pytest.raises(hp.RankDivergenceError, match="both summing, but with different sizes"):
        reduce(platform, 4 + hp.get_rank(), "summing")


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_that_finishes_early_is_named(platform, leaver):
    reduce(platform, 4, "first")
    with pytest.raises(hp.RankDivergenceError, match=f"is summing but rank {leaver} finished"):
        hp.destroy_process_group() if hp.get_rank() == leaver else reduce(platform, 4, "summing")


@pytest.mark.ranks(3, joined=False)
def test_a_wait_times_out_with_the_missing_ranks_named(platform):
    hp.init_process_group(timeout=3)
    reduce(platform, 4, "first")
    if hp.get_rank() == 2:
        time.sleep(5)
    with pytest.raises(hp.RankTimeoutError, match="waited 3 s for rank 2 while summing"):
        reduce(platform, 4, "summing")


@pytest.mark.ranks(2, joined=False)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_rank_is_named(platform, victim):
    if os.environ["RANK"] == str(victim):
        if child := os.fork():  # the child is the rank, so that this process can still report
            os.waitpid(child, 0)
            return
        hp.init_device_mesh("cpu", (2,))
        hp.barrier()
        os._exit(1)
    with pytest.raises(hp.CommunicationError, match=f"rank {victim} failed or was killed"):
        hp.init_device_mesh("cpu", (2,))
        hp.barrier()
        reduce(platform, 4, "summing")


@pytest.mark.ranks(2, joined=False)
def test_ranks_can_leave_and_join_again(platform):
    old = hp.init_device_mesh("cpu", (2,))
    hp.destroy_process_group()
    assert not hp.is_initialized()
    assert platform.memory.to_numpy(reduce(platform, 2, "summing")[0]).tolist() == [0, 0]
    with pytest.raises(hp.CommunicationError, match="was destroyed"):
        old.get_group().barrier("waiting")
