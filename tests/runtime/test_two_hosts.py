"""Training across two hosts, and what happens when the network between them fails."""

import json
import sys
import time

import pytest

from tests.harness.pool import ROOT
from tests.runtime.hosts import ADDRESSES
from tests.trainer.runs import assert_same_curves, small_config, train_plainly

TRAIN = [ROOT / "scripts" / "train_lm.py", "run.yaml"]


def torchrun(hosts, **environment):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=1",
        "--master-port=29500",
    ]
    return [
        hosts.start(host, *launcher, f"--node-rank={host}", f"--master-addr={address}", *TRAIN, **environment)
        for host, address in enumerate(["127.0.0.1", ADDRESSES[0]])
    ]


def as_under_srun(hosts, **environment):
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", **environment}
    job["SLURM_STEP_NODELIST"] = "node[1-2]"
    return [hosts.start(host, sys.executable, *TRAIN, SLURM_PROCID=str(host), **job) for host in range(2)]


def write_config(folder, backend, steps):
    config = small_config(folder, {"train.backend": backend, "train.max_steps": steps})
    (folder / "run.yaml").write_text(config.model_dump_json())
    return config


def test_torchrun_on_two_hosts_matches_one_process(hosts, pool, tmp_path, backend):
    config = write_config(tmp_path, backend, 5)
    assert [job.wait(200) for job in torchrun(hosts)] == [0, 0], hosts.log(0) + hosts.log(1)
    rows = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert_same_curves(list(rows), pool.shared(backend, 1).run(train_plainly, config)[0])
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert len(record["local_parameters"]) == 2 and record["bytes_sent"]["dp_shard"] > 0


@pytest.mark.parametrize(("backend", "launch"), [("torch", torchrun), ("mindspore", as_under_srun)])
def test_a_cut_link_ends_in_a_named_error_on_both_hosts(hosts, tmp_path, backend, launch):
    write_config(tmp_path, backend, 20_000)
    jobs, metrics = launch(hosts, HYPER_PARALLEL_TIMEOUT="60"), tmp_path / "run" / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_text()):
        assert [job.poll() for job in jobs] == [None, None], hosts.log(0) + hosts.log(1)
        time.sleep(0.1)
    hosts.cut_the_cable()
    for host, job in enumerate(jobs):
        assert job.wait(100) != 0
        assert f"rank {1 - host} has not answered for 6 s: its host is down, or the network" in hosts.log(host)


SUM = """
import numpy, hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world
platform = hp.get_platform()
ones = platform.memory.from_numpy(numpy.ones(4 << 20, "float32"), "cpu")
(total,) = platform.comm.group(None, "cpu").all_reduce([ones], "summing")()
assert (platform.memory.to_numpy(total) == 2).all() and current_world().transport_name == "shm"
"""
LIMITS = "from hyper_parallel.cli._checkup import check_up; print(*map(' '.join, check_up([])))"


@pytest.mark.parametrize("backend", ["torch"])
def test_a_small_dev_shm_is_no_obstacle_and_the_doctor_says_whom_it_harms(hosts, tmp_path, backend):
    (tmp_path / "sum.py").write_text(SUM)
    job = hosts.start(
        0, sys.executable, "-m", "hyper_parallel", "run", "-n2", "sum.py", HYPER_PARALLEL_PLATFORM=backend
    )
    assert job.wait(200) == 0, hosts.log(0)
    assert hosts.start(1, sys.executable, "-c", LIMITS).wait(100) == 0
    assert "warning /dev/shm only 1 MiB." in hosts.log(1)
