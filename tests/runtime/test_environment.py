"""Reading a launcher's variables."""

import random

import pytest

from hyper_parallel.runtime.environment import Launch, first_host, read_launch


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
    }[launcher]
    return {name: str(value) for name, value in values.items()}


@pytest.mark.parametrize("launcher", ["torchrun", "msrun", "srun"])
def test_any_place_is_read_back_and_any_damage_is_a_clear_error(launcher):
    rng = random.Random(0)
    for _ in range(500):
        size = rng.randint(2, 5000)
        rank, local, host = rng.randrange(size), rng.randrange(8), f"node{rng.randrange(99)}"
        environ = variables(launcher, rank, size, local, host)
        launch = read_launch(environ)
        assert (launch.rank, launch.size, launch.local_rank, launch.host) == (rank, size, local, host)
        assert not launch.one_host and 0 < launch.port < 65535

        name = rng.choice(sorted(environ))
        environ[name] = rng.choice(["", "-1", "1.5", "two", "99999999", " ", "0x10", "[", "\N{SUPERSCRIPT TWO}"])
        try:
            launch = read_launch(environ)
        except ValueError as error:
            assert name in str(error)
        else:
            assert 0 <= launch.rank < launch.size and launch.local_rank >= 0 and 0 <= launch.port <= 65535


def test_no_launcher_and_a_slurm_batch_script_are_worlds_of_one():
    assert read_launch({}) == read_launch({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) == Launch()


def test_torchrun_under_srun_decides():
    environ = {**variables("srun", 1, 2, 0, "a"), **variables("torchrun", 11, 16, 3, "b")}
    assert (read_launch(environ).rank, read_launch(environ).host) == (11, "b")


def test_the_first_host_of_any_slurm_list():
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
        assert first_host(",".join(written for written, _ in entries)) == entries[0][1]
