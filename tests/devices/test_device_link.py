"""What only the device link does: buckets, failures that the library cannot name, and starting the library."""

import contextlib
import os
import sys
import time
from datetime import timedelta

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.platform.api import Incoming
from hyper_parallel.platform.common import device_link
from hyper_parallel.runtime.process_group import current_world
from tests.contract import test_groups
from tests.harness import stand_in
from tests.harness.pool import RankFailure

on_ranks_to_break = pytest.mark.ranks(2, links=("stand-in",), fresh=True)


def ones(platform, count, dtype="float32"):
    return platform.ops.cast(platform.memory.from_numpy(np.ones(count, np.float32), "cpu"), dtype)


def reduce(platform, count, doing, ranks=None):
    return platform.comm.group(ranks, "cpu").all_reduce([ones(platform, count)], doing)()


@pytest.mark.ranks(2, links=("stand-in",))
def test_small_tensors_move_in_one_collective_and_are_reduced_in_one_for_each_dtype(platform):
    group, calls = platform.comm.group(None, "cpu"), stand_in.current.calls
    tensors = [ones(platform, 3, dtype) for dtype in ("float32", "bfloat16", "float16", "uint8", "bool")]
    calls.clear()
    group.all_gather(tensors, [(5,)] * 5, "gathering")()
    group.reduce_scatter(tensors, [(2,)] * 5, "scattering", "max")()
    group.all_reduce(tensors, "reducing")()
    group.broadcast(tensors, 1, "broadcasting")()
    assert calls == {"all_gather": 1, "reduce_scatter": 3, "all_reduce": 3, "broadcast": 1}


@pytest.mark.ranks(2, links=("stand-in", "default"))
def test_traffic_is_counted_as_on_the_host(platform):
    group, sent = platform.comm.group(None, "cpu", "counted"), current_world().bytes_sent
    group.all_gather([ones(platform, 3, "float16")], [(5,)], "gathering")()
    group.reduce_scatter([ones(platform, 5)], [(3,)], "scattering")()
    group.all_reduce([ones(platform, 10)], "reducing")()
    group.all_to_all(ones(platform, 4), [2, 2], [2, 2], "dealing")()
    assert sent["counted"] == 6 + 12 + 40 + 8


@pytest.mark.ranks(2, links=("stand-in",))
def test_a_launch_waits_for_nobody_and_a_dropped_call_keeps_its_buffers(platform):
    group, monitor = platform.comm.group(None, "cpu"), current_world().monitor
    if group.index == 1:
        monitor.fetch("launched", "waiting for rank 0's launch")
    group.all_gather([ones(platform, 3)], [(6,)], "gathering")
    if group.index == 0:
        monitor.publish("launched", "")
    assert platform.memory.to_numpy(reduce(platform, 1, "reducing")[0]).tolist() == [2]
    assert not group._abandoned


@pytest.mark.ranks(3, links=("stand-in",), fresh=True)
@pytest.mark.parametrize("sizes", ["equal", "unequal"])
def test_ranks_in_different_units_are_named(platform, sizes):
    odd = hp.get_rank() == 1
    with pytest.raises(hp.RankDivergenceError, match=r"rank \d is gathering '[ab]' but rank \d is gathering '[ab]'"):
        reduce(platform, 5 if odd and sizes == "unequal" else 4, f"gathering '{'b' if odd else 'a'}'")
        while True:  # equal sizes pair up, and training goes on until the notes have been compared
            reduce(platform, 4, "going on")


@on_ranks_to_break
@pytest.mark.parametrize("mistake", ["message", "rows", "order"])
def test_a_mismatch_that_only_two_ranks_can_see_is_named(platform, mistake):
    group, rank = platform.comm.group(None, "cpu"), hp.get_rank()
    with pytest.raises(
        hp.RankDivergenceError, match=r"are both (passing a message from rank 0 to rank 1|dealing), but"
    ):
        if mistake == "message":
            group.exchange(*(([], [Incoming(0, (3,), "float32")]) if rank else ([(1, ones(platform, 2))], [])), "x")()
        elif mistake == "rows":
            group.all_to_all(ones(platform, 2), [1, 1], [2, 1] if rank else [1, 1], "dealing")()
        else:
            reduce(platform, 2, "dealing", ranks=[rank, 1 - rank])
        while True:
            reduce(platform, 4, "going on")


@pytest.mark.ranks(2, joined=False)
@pytest.mark.parametrize("doing", ["summing", "passing a message from rank 1 to rank 0", "making a group"])
def test_a_wait_times_out_with_the_missing_rank_named(platform, doing):
    hp.init_process_group(timeout=4)
    stand_in.attach(platform)
    group = None if doing == "making a group" else platform.comm.group(None, "cpu")
    while hp.get_rank() == 1 and not current_world().monitor.failure:
        time.sleep(0.05)
    with pytest.raises(hp.RankTimeoutError, match=f"rank 0 waited 4 s for rank 1 while {doing}"):
        if "message" in doing:
            group.exchange([], [Incoming(1 - group.index, (1,), "float32")], "receiving")()
        reduce(platform, 4, "summing")


def diverge_for_good(folder):
    device_link.GRACE_SECONDS, stand_in.current.stuck = 0.5, True
    sys.stderr = open(folder / str(hp.get_rank()), "w")  # noqa: SIM115
    reduce(hp.get_platform(), 1 + hp.get_rank(), f"in unit {hp.get_rank()}")


def test_a_rank_that_cannot_be_woken_prints_the_error_and_exits(pool, backend, tmp_path):
    with contextlib.closing(pool.fresh(backend, 2, "stand-in")) as ranks, pytest.raises(RankFailure, match="died"):
        ranks.run(diverge_for_good, tmp_path)
    printed = "".join(path.read_text() for path in tmp_path.iterdir())
    assert "RankDivergenceError: rank 0 is in unit 0 but rank 1 is in unit 1" in printed


@on_ranks_to_break
def test_a_rank_that_got_the_error_lives_on(platform):
    device_link.GRACE_SECONDS = 2
    with pytest.raises(hp.RankDivergenceError):
        reduce(platform, 1 + hp.get_rank(), "summing")
    time.sleep(2.5)


@pytest.mark.ranks(3, backends=("torch",), joined=False)
@pytest.mark.parametrize("adopted", [False, True])
def test_the_driver_over_the_real_torch_distributed(platform, adopted, tmp_path):
    import torch.distributed as dist

    from hyper_parallel.platform.torch.comm import device_link

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if adopted:
        place = {"rank": int(os.environ["RANK"]), "world_size": 3, "timeout": timedelta(seconds=100)}
        dist.init_process_group("gloo", f"file://{tmp_path}/store", **place)
    platform.comm.attach("cpu", device_link(current_world(), "cpu"))
    for name, test in vars(test_groups).items():
        if name.startswith("test_"):
            test(platform, "cpu")
    if adopted:  # our groups, which not all ranks made, have not upset the count by which torch names the user's
        dist.barrier(dist.new_group([0, 1, 2]))
    hp.destroy_process_group()
    assert dist.is_initialized() == adopted
