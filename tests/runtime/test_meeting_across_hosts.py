"""How ranks on two hosts meet, with no framework."""

import sys

from tests.runtime.hosts import ADDRESSES
from tests.runtime.places import SCRIPT, found

SECOND_NETWORK = "198.51.100.1", "198.51.100.2"  # reserved for examples too


def by_hand(rank, size=2, address="node1"):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": address, "MASTER_PORT": 29500}


def by_srun(rank):
    return {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": 2, "SLURM_JOB_ID": 7, "SLURM_STEP_NODELIST": "node[1-2]"}


def by_msrun(rank):
    return {"RANK_ID": rank, "MS_WORKER_NUM": 2, "MS_SCHED_HOST": ADDRESSES[0], "MS_SCHED_PORT": 8118}


def finish(hosts, jobs):
    assert [job.wait(100) for job in jobs] == [0] * len(jobs), hosts.log(0) + hosts.log(1)


def test_ranks_meet_however_they_spell_the_address_and_count_their_own_local_ranks(hosts, tmp_path):
    spellings = "localhost", "node1", "node1", ADDRESSES[0]
    finish(
        hosts, [hosts.start(rank % 2, sys.executable, SCRIPT, **by_hand(rank, 4, spellings[rank])) for rank in range(4)]
    )
    assert found(tmp_path, "local", "address") == [(rank // 2, ADDRESSES[rank % 2]) for rank in range(4)]


def test_our_launcher_under_srun_makes_one_job_wherever_the_first_task_is(hosts, tmp_path):
    command, arbitrary = (
        [sys.executable, "-m", "hyper_parallel", "run", "-n2", SCRIPT],
        {"SLURM_DISTRIBUTION": "arbitrary"},
    )
    finish(hosts, [hosts.start(1 - task, *command, **by_srun(task), **arbitrary) for task in range(2)])
    assert found(tmp_path, "size", "local", "host") == [
        (4, local, host) for host in ("node2", "node1") for local in (0, 1)
    ]


def test_hosts_without_a_shared_home(hosts, tmp_path):
    def start(variables, folder=None, **more):
        """Each host has a home of its own, and with `folder` a working directory too."""
        jobs = []
        for host in range(2):
            (own := tmp_path / f"host{host}").mkdir(exist_ok=True)
            words = ["env", "-C", own if folder else tmp_path, sys.executable, SCRIPT, tmp_path]
            jobs.append(hosts.start(host, *words, **variables(host), HOME=own, **more))
        return jobs

    finish(hosts, start(by_srun))
    finish(hosts, start(by_msrun, "own", HYPER_PARALLEL_SECRET="sixteen letters or more"))
    assert not hosts.log(0) + hosts.log(1)
    finish(hosts, start(by_hand, "own"))
    assert "rank 1 joined without a secret" in hosts.log(0) and not list(tmp_path.rglob(".hyper-parallel-*"))
    first, second = start(by_srun, "own")
    assert second.wait(100) == 1 and first.poll() is None
    assert "refused node2: " in hosts.log(1) and "Set HYPER_PARALLEL_SECRET" in hosts.log(1)


def test_a_named_interface_is_the_only_one_used(hosts, tmp_path):
    hosts.add_cable("eth1", SECOND_NETWORK)
    jobs = [hosts.start(0, sys.executable, SCRIPT, **by_hand(0), HYPER_PARALLEL_INTERFACE="eth1")]
    while len(listening := hosts.listening(0)) < 2:
        assert jobs[0].poll() is None, hosts.log(0)
    assert {address.partition(":")[0] for address in listening} == {"127.0.0.1", SECOND_NETWORK[0]}
    variables = by_hand(1, address=SECOND_NETWORK[0])
    jobs.append(hosts.start(1, sys.executable, SCRIPT, **variables, HYPER_PARALLEL_INTERFACE="198.51.100.0/24"))
    finish(hosts, jobs)
    assert found(tmp_path, "address") == [(address,) for address in SECOND_NETWORK]
