"""`hyper-parallel run` and `spawn`, as users meet them. These ranks load no framework, so they start quickly."""

import os
import pty
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import hyper_parallel as hp
from hyper_parallel.cli import main
from hyper_parallel.runtime.launcher import rank_environments
from hyper_parallel.transport.cores import usable_cores
from tests.harness.pool import clean_environment

HEAD = "import os, signal, subprocess, sys, time\nimport hyper_parallel as hp\n"
SLEEPERS = """
    def sleep(rank):
        child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(100)"])
        print(os.getpid(), child.pid)
        time.sleep(100)

    if __name__ == "__main__":
        sleep(0) if "RANK" in os.environ else hp.spawn(sleep, nprocs=2)
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(code, *words, nproc=2, stdin=subprocess.DEVNULL, **environment):
        script = tmp_path / "script.py"
        script.write_text(HEAD + textwrap.dedent(code))
        launcher = ["-m", "hyper_parallel", "run", "--nproc", str(nproc)] if nproc else []
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, *launcher, script, *words]
        started.append(subprocess.Popen(command, env=clean_environment(**environment), text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def finish(process):
    out, err = process.communicate(timeout=60)
    return process.returncode, sorted(out.splitlines()), err


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] not in "ZX"
    except OSError:
        return False


def test_ranks_get_their_place_and_the_scripts_arguments(start):
    job = start("print(hp.get_rank(), hp.get_world_size(), *sys.argv[1:])", "--nproc", "9", "-h", "a b", nproc=3)
    assert finish(job) == (0, [f"{rank} 3 --nproc 9 -h a b" for rank in range(3)], "")


@pytest.mark.parametrize("culprit", [0, 2])
def test_only_the_first_failure_is_shown_though_others_fail_sooner(start, culprit):
    status, _, err = finish(
        start(
            f"""
            try:
                if hp.get_rank() == {culprit}:
                    raise KeyError("the cause")
                hp.barrier()
            finally:
                hp.destroy_process_group()
                time.sleep(0.5 * (os.environ["RANK"] == "{culprit}"))
            """,
            nproc=3,
        )
    )
    assert status == 1 and err.startswith("Traceback") and err.count("Traceback") == 1
    assert err.endswith(
        f"KeyError: 'the cause'\nhyper-parallel: rank {culprit} failed; the other ranks were stopped.\n"
    )


@pytest.mark.parametrize(
    ("end", "status", "words"),
    [("os._exit(7)", 7, "rank 1 exited with status 7"), ("os.kill(os.getpid(), 9)", 137, "killed by SIGKILL")],
)
def test_a_rank_that_ignores_sigterm_is_stopped_when_another_dies(start, end, status, words):
    code = f"signal.signal(signal.SIGTERM, signal.SIG_IGN)\nhp.barrier()\n{end} if hp.get_rank() else time.sleep(100)"
    actual, _, err = finish(start(code))
    assert actual == status and words in err


@pytest.mark.parametrize("nproc", [2, None], ids=["run", "spawn"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_launcher(start, number, nproc):
    job = start(SLEEPERS, nproc=nproc)
    pids = [int(pid) for _ in range(2) for pid in job.stdout.readline().split()]
    assert len(pids) == 4 and all(map(is_running, pids))
    job.send_signal(number)
    status, _, err = finish(job)
    assert status in (128 + number, -number)
    assert nproc is None or "Traceback" not in err
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))


@pytest.mark.parametrize(("grace", "status", "lines"), [("30", 0, ["saved"] * 2), ("0.2", 143, [])])
def test_sigterm_leaves_time_to_save(start, grace, status, lines):
    code = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        hp.barrier()
        print("ready")
        signal.sigwait([signal.SIGTERM])
        time.sleep(2.5)
        hp.barrier()
        print("saved")
    """
    job = start(code, HYPER_PARALLEL_GRACE=grace)
    assert job.stdout.readline() == job.stdout.readline() == "ready\n"
    job.terminate()
    assert finish(job)[:2] == (status, lines)


def test_rank_0_reads_the_terminal(start):
    keyboard, terminal = pty.openpty()
    job = start("print(hp.get_rank(), sys.stdin.isatty(), sys.stdin.readline().strip())", stdin=terminal)
    os.write(keyboard, b"typed\n")
    assert finish(job) == (0, ["0 True typed", "1 False "], "")
    os.close(keyboard)
    os.close(terminal)


def test_a_usage_error_on_all_ranks_is_one_line(start):
    job = start("from hyper_parallel.cli import main\nsys.exit(main(['run', 'absent.py']))", nproc=3)
    status, _, err = finish(job)
    assert status == 2 and err.count("\n") == 1 and "'absent.py' does not exist" in err


def test_help_loads_no_framework(start):
    code = """
        import atexit
        from hyper_parallel.cli import main
        atexit.register(lambda: print("loaded", sorted({"torch", "mindspore"} & set(sys.modules))))
        main(["--help"])
    """
    status, lines, _ = finish(start(code, nproc=None))
    assert status == 0 and "loaded []" in lines


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the script"),
        (["--nproc", "0", __file__], "from 1 to 256, not 0"),
        (["--nproc", "100000", __file__], "from 1 to 256"),
        (["--nprocs=2", __file__], "Unknown option --nprocs=2"),
    ],
)
def test_bad_arguments_get_one_line(capsys, words, message):
    assert main(["run", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_cores_are_shared_unless_the_user_says_otherwise():
    for nproc in (1, 2, 200):
        assert rank_environments(nproc, {})[0]["OMP_NUM_THREADS"] == str(max(1, usable_cores() // nproc))
    chosen = rank_environments(2, {"OMP_NUM_THREADS": "5", "GLOG_v": "1", "RANK": "9"})[1]
    assert [chosen[name] for name in ("MKL_NUM_THREADS", "GLOG_v", "RANK")] == ["5", "1", "1"]
    assert "MS_DEV_LAUNCH_BLOCKING" not in rank_environments(1, {"ASCEND_HOME_PATH": "/opt"})[0]


def describe(rank, nbytes):
    return rank, hp.get_rank(), hp.get_world_size(), bytes(nbytes)


def fail_on(rank, culprit, status):
    hp.barrier()
    if rank == culprit:
        os._exit(status) if status else {}["the cause"]
    hp.barrier()


def test_spawn_returns_results_by_rank_and_leaves_the_caller_alone():
    before = dict(os.environ), signal.getsignal(signal.SIGINT)
    assert hp.spawn(describe, (1 << 20,), 2) == [(rank, rank, 2, bytes(1 << 20)) for rank in range(2)]
    assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == before


@pytest.mark.parametrize(("status", "words"), [(0, r"(?s)in fail_on.*KeyError: 'the cause'"), (5, "with status 5")])
def test_spawn_raises_the_first_failure(status, words):
    with pytest.raises(hp.RankFailedError, match=words) as caught:
        hp.spawn(fail_on, (1, status), 2)
    assert (caught.value.rank, caught.value.exit_status) == (1, status or 1)


def test_spawn_refuses_a_function_that_ranks_cannot_import():
    with pytest.raises(TypeError, match="top level of a file"):
        hp.spawn(lambda rank: None)
