"""Large jobs. `python -m benchmarks scale` measures larger ones."""

import random
import resource
from functools import partial

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.transport.blame import Whereabouts, blame
from hyper_parallel.transport.divergence import DivergenceDetector, Overdue, Stall
from hyper_parallel.transport.rank_sets import everyone, pack, unpack
from hyper_parallel.transport.wire import Wire
from tests.runtime import crowd


def test_any_group_is_read_back_and_a_slice_of_a_mesh_is_short():
    rng = random.Random(0)
    for _ in range(300):
        ranks = tuple(rng.choices(range(6), k=rng.randint(0, 8)))
        assert unpack(pack(ranks)) == ranks
        shape = [rng.randint(1, 7) for _ in range(4)]
        mesh = np.arange(np.prod(shape)).reshape(shape).transpose(rng.sample(range(4), 4))
        ranks = tuple(mesh[tuple(rng.choice([slice(None), rng.randrange(n)]) for n in mesh.shape)].ravel().tolist())
        assert unpack(pack(ranks)) == ranks and len(pack(ranks)) < 32


def test_the_detector_keeps_just_the_steps_that_some_rank_lacks():
    rng, group = random.Random(0), pack(everyone(5))
    detector, counts = DivergenceDetector(-1), [0] * 5
    for _ in range(500):
        rank, more = rng.randrange(5), rng.randint(1, 3)
        steps = [(f"step {at}", 0) for at in range(counts[rank], counts[rank] + more)]
        assert detector.report(rank, group, steps) is None
        counts[rank] += more
        behind = [rank for rank, count in enumerate(counts) if count == min(counts)]
        assert [stall.behind for stall in detector.stalls()] == [behind] * (len(behind) < 5)
        assert len(behind) == 5 or detector.overdue().doing == f"step {min(counts)}"


def test_one_stuck_rank_among_thousands_is_blamed_alone():
    size, stuck = 16_384, 9_001
    host, whole = tuple(range(9_000, 9_008)), pack(everyone(size))
    stalls = [Stall(pack(host), [rank for rank in host if rank != stuck], [stuck])]
    stalls.append(Stall(whole, [rank for rank in range(size) if rank not in host], list(host)))
    answers = {rank: Whereabouts("waits", [pack(host) if rank in host else whole]) for rank in range(size)}
    answers[stuck] = Whereabouts("is in load (data.py:7)", [])
    lines = blame(Overdue(0, "summing", whole), answers, stalls, 600).text.splitlines()
    assert lines[:2] == ["rank 0 waited 600 s for rank 9001 while summing.", "  rank 9001 is in load (data.py:7)."]


def bytes_received(stage, world):
    """By rank 0's coordinator and monitor, for each rank."""
    if world.rank:
        return stage(world)
    sizes, receive = [], Wire.receive
    Wire.receive = lambda wire: sizes.append(len(str(messages := receive(wire)))) or messages
    try:
        return stage(world), sum(sizes) / world.size
    finally:
        Wire.receive = receive


def each_its_own(world):
    """More ranks differ than are asked in one round, and only the last by too much."""
    after = [1 + 1e-6 * world.rank + (world.rank == world.size - 1)] * 4
    weights = [crowd.Weight("norm", "whole", 0, [0.0] * 4, after)]
    return crowd.judge_step(ObjectCollectives("auditing", world), weights, {}, stage=0, may_idle=False, is_idle=False)


def large_report(world):
    report = "x" * (70 << 20) if world.rank == 1 else ""
    return ObjectCollectives("reporting", world).consult(lambda: report, lambda each: [len(each[1])] * len(each))


@pytest.mark.slow
def test_more_ranks_than_the_usual_limit_on_open_files_join_and_are_audited():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= hard < 2048:
        pytest.skip("the hard limit on open files is too low")
    stages = {
        "groups": partial(bytes_received, crowd.mesh_groups),
        "sound": partial(bytes_received, crowd.audit),
        "astray": partial(crowd.audit, layers=1, astray=1093),
    }
    found = {name: figures[0] for name, figures in crowd.run_crowd(1100, stages, (1024, hard)).items()}
    assert found["groups"][1] < 500 and found["sound"][1] < 3000  # its sketches would be 50,000
    assert found["sound"][0] == ("", "", False)
    assert "'model.layers.0.q.weight' is updated differently" in found["astray"].error
    assert "(On ranks 5, 13, 21," in found["astray"].error


@pytest.mark.slow
def test_long_reports_and_many_rounds_of_the_audit():
    found = crowd.run_crowd(300, {"own": each_its_own, "large": large_report})
    assert "'norm' is updated differently" in found["own"][0].error and found["large"][0] == 70 << 20


@pytest.mark.slow
def test_a_hard_limit_on_open_files_is_named():
    with pytest.raises(hp.CommunicationError, match=r"each of 100 ranks, but may have only 64 open files.*ulimit -n"):
        crowd.run_crowd(100, {}, (64, 64))
