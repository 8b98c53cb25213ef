"""Debian's Slurm."""

import sys
import time

import pytest

from tests.runtime.places import SCRIPT, found
from tests.runtime.test_mpirun import MPICH, OPEN_MPI
from tests_launchers.runs import STEPS, Run
from tests_launchers.slurm import Cluster, wait_until


@pytest.fixture
def cluster(hosts, tmp_path):
    return Cluster(hosts, tmp_path / "slurm")


def test_every_way_to_start_four_ranks(cluster, hosts, tmp_path):
    python, ours = [sys.executable, SCRIPT], [sys.executable, "-m", "hyper_parallel", "run", "-n2", SCRIPT]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
    ]
    torchrun += ["--rdzv-endpoint=node1:29400", SCRIPT]
    srun, allocation = ["srun", "-N2", "--kill-on-bad-exit"], ["salloc", "-N2", "--ntasks-per-node=2"]
    four, arbitrary = [*srun, "--ntasks-per-node=2"], ["srun", "-m", "arbitrary", "-w"]
    by_hand = ["sh", "-c", 'RANK=$SLURM_PROCID exec "$@"', "sh"]
    address = {"MASTER_ADDR": "node1", "MASTER_PORT": 29500}
    for command, environment, nodes in [
        ([*four, *python], {}, "1122"),
        ([*four, "-m", "cyclic", "--mpi=pmi2", *python], {"WORLD_SIZE": 4}, "1212"),
        ([*four, *by_hand, *python], {"WORLD_SIZE": 4, **address}, "1122"),
        ([*arbitrary, "node2,node1,node1,node2", "-n4", *python], {}, "2112"),
        ([*srun, *ours], {}, "1122"),
        ([*arbitrary, "node2,node1", "-n2", *ours], {}, "2211"),
        (["srun", "-N1", "-n2", "-w", "node2", *ours], {}, "2222"),
        ([*srun, *torchrun], {}, "1122"),
        ([*allocation, *OPEN_MPI, "--bind-to", "none", *python], address, "1122"),
        ([*allocation, *MPICH, *python], address, "1122"),
    ]:
        assert cluster.start(*command, **environment).wait(200) == 0, (command, hosts.log(0)[-3000:])
        wanted = [(4, f"node{node}", nodes[:rank].count(node)) for rank, node in enumerate(nodes)]
        assert found(tmp_path, "size", "host", "local") == wanted, command
    for mpirun in OPEN_MPI, MPICH:
        said = len(hosts.log(0))
        assert cluster.start(*allocation, *mpirun, *python).wait(200) != 0
        assert "does not tell them which has rank 0" in hosts.log(0)[said:]


def test_a_job_that_is_suspended_and_requeued_has_the_curve_of_an_unbroken_run(cluster, hosts, tmp_path):
    (run := Run(tmp_path)).allow(3)
    script = f"srun --kill-on-bad-exit {sys.executable} train.py"
    options = ["--parsable", "-N2", "--requeue", "--open-mode=append", "--output=0.log", "--wrap", script]
    job = cluster.ask("sbatch", *options, HYPER_PARALLEL_TIMEOUT=15)
    wait_until(lambda: (3, 2) in run.steps(), hosts)
    cluster.ask("scontrol", "suspend", job)
    time.sleep(22)
    cluster.ask("scontrol", "resume", job)
    run.allow(5)
    wait_until(lambda: (5, 2) in run.steps(), hosts)
    cluster.ask("scontrol", "requeue", job)
    wait_until(lambda: "DUE TO JOB REQUEUE" in hosts.log(0), hosts)
    run.allow(STEPS + 1)
    wait_until(lambda: not cluster.ask("squeue", "-h"), hosts)
    assert all(word in cluster.ask("scontrol", "show", "job", job) for word in ("JobState=COMPLETED", "Restarts=1"))
    assert "Error" not in hosts.log(0)
    run.assert_unbroken()
