"""Reading a launcher's variables."""

import random

import pytest

from hyper_parallel.runtime.environment import (
    Launch,
    hosts_in,
    is_relayed,
    read_launch,
    read_nodes,
    strands_late_hosts,
    stray_variables,
)
from hyper_parallel.runtime.launcher import rank_environments


def variables(launcher, rank, size, local, host):
    values = {
        "torchrun": {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local, "MASTER_ADDR": host, "MASTER_PORT": 29500},
        "msrun": {
            **{"MS_WORKER_NUM": size, "RANK_ID": rank, "MS_NODE_ID": rank, "DEVICE_ID": local},
            **{"MS_SCHED_HOST": host, "MS_SCHED_PORT": 8118},
        },
        "srun": {
            **{"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": size, "SLURM_LOCALID": local},
            **{"SLURM_JOB_ID": 4711, "SLURM_STEP_NODELIST": f"{host},other", "SLURM_STEP_NUM_NODES": 2},
        },
        "Open MPI": {
            **{"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": size, "OMPI_COMM_WORLD_LOCAL_RANK": local},
            **{"OMPI_COMM_WORLD_LOCAL_SIZE": 1, "MASTER_ADDR": host},
        },
        "MPICH": {
            "PMI_RANK": rank,
            "PMI_SIZE": size,
            "MPI_LOCALRANKID": local,
            "MPI_LOCALNRANKS": 1,
            "MASTER_ADDR": host,
        },
    }[launcher]
    return {name: str(value) for name, value in values.items()}


@pytest.mark.parametrize("launcher", ["torchrun", "msrun", "srun", "Open MPI", "MPICH"])
def test_any_place_is_read_back_and_any_damage_is_a_clear_error(launcher):
    rng = random.Random(0)
    for _ in range(500):
        size = rng.randint(2, 5000)
        rank, local, host = rng.randrange(size), rng.randrange(8), f"node{rng.randrange(99)}"
        environ = variables(launcher, rank, size, local, host)
        launch = read_launch(environ)
        assert (launch.rank, launch.size, launch.local_rank, launch.hosts) == (rank, size, local, (host,))
        assert not launch.one_host and 0 < launch.port < 65535

        name = rng.choice(sorted(environ))
        environ[name] = rng.choice(["", "-1", "1.5", "two", "99999999", " ", "0x10", "[", "\N{SUPERSCRIPT TWO}"])
        try:
            launch = read_launch(environ)
        except ValueError as error:
            assert name in str(error)
        else:
            assert 0 <= launch.rank < launch.size and (launch.local_rank or 0) >= 0 and 0 <= launch.port <= 65535


def test_no_launcher_and_a_slurm_batch_script_are_worlds_of_one():
    assert read_launch({}) == read_launch({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) == Launch()


def test_the_innermost_launcher_decides():
    srun, torchrun = variables("srun", 1, 2, 0, "a"), variables("torchrun", 11, 16, 3, "b")
    for environ, place in [
        (srun | torchrun, (11, 16, ("b",))),
        (srun | variables("Open MPI", 5, 8, 1, "c"), (5, 8, ("c",))),  # srun has started its daemons
        (srun | variables("MPICH", 5, 8, 1, "c"), (5, 8, ("c",))),
        (srun | {"PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2, ("a",))),  # srun --mpi=pmi2
        (srun | {"WORLD_SIZE": "2", "MASTER_ADDR": "d"}, (1, 2, ("d",))),
        (srun | {"WORLD_SIZE": "2", "RANK": "0"}, (0, 2, ("a",))),
        (srun | {"SLURM_DISTRIBUTION": "arbitrary"}, (1, 2, ("a", "other"))),
    ]:
        assert ((launch := read_launch(environ)).rank, launch.size, launch.hosts) == place


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        (variables("Open MPI", 1, 2, 0, ""), "mpirun -x MASTER_ADDR=HOST"),
        (variables("MPICH", 1, 2, 0, ""), "mpirun -genv MASTER_ADDR HOST"),
        (variables("srun", 1, 2, 0, "a") | {"WORLD_SIZE": "16"}, "WORLD_SIZE is 16 .* has started 2"),
        ({"PMIX_RANK": "1"}, "one of several"),
        *(
            (variables(outer, 1, 2, 0, "") | {"RANK": "0", "WORLD_SIZE": "1"}, "separate jobs")
            for outer in ("Open MPI", "MPICH", "srun", "msrun")
        ),
    ],
)
def test_a_job_that_cannot_be_joined_is_refused(environ, words):
    with pytest.raises(ValueError, match=words):
        read_launch(environ)


def test_a_restart_on_one_host_does_not_change_the_jobs_name():
    environ = variables("torchrun", 1, 2, 0, "a")
    assert read_launch(environ | {"TORCHELASTIC_RESTART_COUNT": "3"}) == read_launch(environ)


def test_copies_of_our_launcher_make_one_job_under_a_scheduler_and_their_own_elsewhere():
    address = {"MASTER_ADDR": "a", "MASTER_PORT": "23456"}
    srun = variables("srun", 1, 3, 0, "a")
    for environ in [
        srun | {"WORLD_SIZE": "12"},
        srun | {"SLURM_DISTRIBUTION": "arbitrary"},
        variables("MPICH", 1, 3, 0, "a"),
        {"RANK": "1", "WORLD_SIZE": "3", **address},
        {"RANK": "1", "WORLD_SIZE": "12", "PET_NNODES": "3", "PET_NODE_RANK": "1", **address},
        {"PET_NNODES": "3", "PET_NODE_RANK": "1", **{f"PET_{name}": value for name, value in address.items()}},
    ]:
        node = read_nodes(environ)
        ranks = [read_launch(each) for each in rank_environments(4, environ, node)]
        assert [(each.rank, each.local_rank) for each in ranks] == [(4, 0), (5, 1), (6, 2), (7, 3)]
        assert {(each.size, each.one_host, each.hosts, each.port) for each in ranks} == {
            (12, False, node.hosts, node.port)
        }
        assert ranks[0].is_open == node.is_open
    for environ in {"WORLD_SIZE": "8"}, srun | {"SLURM_PTY_PORT": "1"}, rank_environments(2, srun)[1]:
        assert read_nodes(environ).size == 1
    with pytest.raises(ValueError, match="elastic job"):
        read_nodes({"PET_NNODES": "1:4"})


def test_the_hosts_of_any_slurm_list():
    assert list(hosts_in("r[1-2]n[09-10,3],x")) == [f"r{r}n{n}" for r in "12" for n in ("09", "10", "3")] + ["x"]
    rng = random.Random(0)
    for _ in range(300):
        entries = []
        for _ in range(rng.randint(1, 3)):
            written = first = ""
            for _ in range(rng.randint(1, 2)):
                name, number = rng.choice(["gpu", "-n", "r1c"]), f"{rng.randrange(50):0{rng.randint(1, 4)}}"
                written += name + rng.choice([number, f"[{number}-77]", f"[{number},80-82,90]"])
                first += name + number
            entries.append((written, first))
        assert next(hosts_in(",".join(written for written, _ in entries))) == entries[0][1]


def test_a_smaller_world_needs_an_inner_launcher_and_leftovers_name_no_job():
    outer, left = variables("Open MPI", 1, 4, 0, "a"), {"RANK": "0", "WORLD_SIZE": "2"}
    assert read_launch(rank_environments(1, outer)[0]).size == 1
    assert read_launch(outer | {"RANK": "1", "WORLD_SIZE": "4"}).size == 4
    assert read_nodes(left).size == 1 and stray_variables(left) == ["RANK", "WORLD_SIZE"]
    assert stray_variables({"WORLD_SIZE": "8"}) == ["WORLD_SIZE"]
    assert not stray_variables(left | {"MASTER_ADDR": "a"}) and not stray_variables(outer | left)
    assert is_relayed(outer) and not is_relayed(left)


def test_only_a_range_of_hosts_can_strand_one():
    shared = {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    assert strands_late_hosts(shared, ["torchrun", "--nnodes=1:2", "train.py"])
    assert strands_late_hosts(shared | {"PET_NNODES": "2:4"}, ["torchrun", "train.py"])
    for given in [], ["--nnodes", "2"], ["--nnodes=2:2"]:
        assert not strands_late_hosts(shared, ["torchrun", *given, "train.py", "--ratio", "1:2"])
