"""What a timeout shows, and what does not count towards one."""

import os
import signal
import subprocess
import sys
import time

from tests.harness.pool import clean_environment

# The timeout is short only once the ranks have started, which takes any time on a busy machine.
START = """
import os, pathlib, signal, threading, time, hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
pathlib.Path(f"pid{rank}").write_text(str(os.getpid()))
while len(list(pathlib.Path().glob("pid*"))) < size:
    time.sleep(0.01)
hp.init_process_group(timeout=3)
monitor = current_world().monitor
hp.barrier()
"""
STUCK = """
def load_batch():
    time.sleep(100)
if rank == 2:
    load_batch()
monitor.barrier("summing", (0, 1) if rank == 0 else (1, 2))
"""
# Rank 1 is stopped in a wait, and with more on its way than rank 0's buffers hold.
SUSPENDED = """
if rank == 0:
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.5)
    assert len(monitor.receive("plan", "planning", [1])) == 20 << 20
else:
    sending = threading.Timer(0.4, monitor.send, [[0], "plan", "x" * (20 << 20)])
    sending.start()
    threading.Timer(0.8, os.kill, [os.getpid(), signal.SIGSTOP]).start()
hp.barrier()
"""


def start(folder, script, size):
    (folder / "script.py").write_text(START + script)
    command = [sys.executable, "-m", "hyper_parallel", "run", f"-n{size}", "script.py"]
    return subprocess.Popen(command, cwd=folder, env=clean_environment(), stderr=subprocess.PIPE, text=True)


def wait_until_stopped(job, folder, rank):
    """Returns the rank's pid."""
    while job.poll() is None:
        if (file := folder / f"pid{rank}").exists() and (pid := file.read_text()):
            with open(f"/proc/{pid}/stat") as status:
                if status.read().rpartition(") ")[2].startswith("T"):
                    return int(pid)
        time.sleep(0.02)
    raise AssertionError(job.stderr.read())


def test_a_timeout_shows_the_rank_at_fault_and_its_line_and_nothing_else(tmp_path):
    job = start(tmp_path, STUCK, 3)
    waited, place, advice = job.communicate()[1].splitlines()
    assert job.returncode == 1 and waited.endswith("waited 3 s for rank 2 while summing.")
    assert place.startswith("  rank 2 is in load_batch (") and "script.py:13" in place and "TIMEOUT" in advice


def test_a_job_that_is_suspended_for_longer_than_its_timeout_goes_on(tmp_path):
    job = start(tmp_path, SUSPENDED, 2)
    pids = [wait_until_stopped(job, tmp_path, rank) for rank in range(2)]
    time.sleep(7)  # also past the 5 s after which a connection counts as cut
    for pid in reversed(pids):
        os.kill(pid, signal.SIGCONT)
    assert (job.communicate()[1], job.returncode) == ("", 0)
