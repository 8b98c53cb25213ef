"""Scripts under the real mpirun, on one host. `make test-launchers` takes it to two."""

import shutil
import subprocess
import sys

import pytest

from tests.harness.pool import clean_environment
from tests.runtime.places import SCRIPT, found

# Debian's names, since both are installed side by side there.
OPEN_MPI = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
MPICH = ["mpirun.mpich"]
ON_LOOPBACK = {"Open MPI": [*OPEN_MPI, "--mca", "oob_tcp_if_include", "lo"], "MPICH": [*MPICH, "-iface", "lo"]}


@pytest.mark.parametrize("name", ON_LOOPBACK)
def test_two_jobs_at_once_each_join_their_own_ranks(tmp_path, name):
    if not shutil.which(ON_LOOPBACK[name][0]):
        pytest.skip("this needs Debian's openmpi-bin and mpich")
    commands = {3: ["-n", "3", sys.executable], 4: ["-n", "2", sys.executable, "-m", "hyper_parallel", "run", "-n2"]}
    jobs = {}
    for size, words in commands.items():
        (folder := tmp_path / str(size)).mkdir()
        # Open MPI's own jobs race to make their folder.
        environment = clean_environment(HYPER_PARALLEL_TIMEOUT="60", OMPI_MCA_orte_tmpdir_base=str(folder))
        jobs[size] = subprocess.Popen(
            [*ON_LOOPBACK[name], *words, SCRIPT], cwd=folder, env=environment, stdin=subprocess.DEVNULL
        )
    assert [job.wait() for job in jobs.values()] == [0, 0]
    for size in jobs:
        assert found(tmp_path / str(size), "size", "local", "transport") == [
            (size, rank, "shm") for rank in range(size)
        ]
