"""Starts ranks on this host, with the variables that torchrun would give them."""

from __future__ import annotations

import multiprocessing
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace

from hyper_parallel.errors import UsageError
from hyper_parallel.runtime import reports
from hyper_parallel.runtime.environment import Launch, is_bare, is_relayed, stray_variables
from hyper_parallel.runtime.supervisor import Rank, Supervisor
from hyper_parallel.transport.cores import usable_cores

MOST_RANKS = 256  # on one host
STANDALONE = "To ignore the job that the environment describes, use --standalone."


def launch(command: list[str], nproc: int, env: dict[str, str] | None = None, node: Launch | None = None) -> int:
    """Run `command` as `nproc` ranks, with `env` added to their environment, and return the job's exit status.

    `node` is this process's place among several that each start as many ranks of one job.
    """
    environments = rank_environments(nproc, {**os.environ, **(env or {})}, node)
    with Supervisor() as supervisor:
        for environment in environments:
            _start(supervisor, command, environment)
        culprit = supervisor.wait()
    if (culprit or supervisor.stopped_by) and sys.stdout.isatty() and not is_relayed(os.environ):
        print("\x1b[?25h", flush=True)  # a progress bar that was stopped leaves the cursor hidden
    if supervisor.stopped_by == signal.SIGINT:
        return 128 + signal.SIGINT
    if culprit:
        status = _show_failure(culprit, environments)
        if node and node.size > 1 and culprit.failure and culprit.failure.text.startswith(reports.TIMEOUT):
            print(f"hyper-parallel: this was node {node.rank} of {node.size}. {STANDALONE}", file=sys.stderr)
        return status
    if supervisor.stopped_by and any(rank.status for rank in supervisor.ranks):
        return 128 + supervisor.stopped_by
    return 0


def drop_stray_variables() -> None:
    """Before a command starts ranks of its own."""
    found = {name: os.environ.pop(name) for name in stray_variables(os.environ)}
    if found.get("WORLD_SIZE", "1") != "1":
        print(
            f"hyper-parallel: ignoring WORLD_SIZE={found['WORLD_SIZE']} and running alone, since "
            f"{'MASTER_ADDR' if 'RANK' in found else 'RANK'} is not set.",
            file=sys.stderr,
        )


def announce_bare_job(place: Launch, member: str, way_out: str) -> None:
    """If the variables are only left over, the others never come, and the wait would be silent until the timeout."""
    if place.size > 1 and is_bare(os.environ):
        print(
            f"hyper-parallel: joining {place.hosts[0]}:{place.port} as {member} {place.rank} of {place.size}, since "
            f"RANK, WORLD_SIZE and MASTER_ADDR are set. {way_out}",
            file=sys.stderr,
        )


def rank_environments(nproc: int, base: Mapping[str, str], node: Launch | None = None) -> list[dict[str, str]]:
    if not isinstance(nproc, int) or not 1 <= nproc <= MOST_RANKS:
        raise UsageError(f"The number of ranks must be a whole number from 1 to {MOST_RANKS}, not {nproc!r}.")
    threads = base.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // nproc))
    defaults = {
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads),
        "GLOG_v": "3",  # MindSpore's errors only
        "PYTHONFAULTHANDLER": "1",  # a crash in native code gets a traceback too
    }
    if base.get("HYPER_PARALLEL_TUNE_CPU") != "0" and not _may_use_ascend(base):
        defaults["MS_DEV_LAUNCH_BLOCKING"] = "1"
    if node and node.size > 1:
        return [{**defaults, **base, **own} for own in _part_of_job(nproc, node)]
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    job = {
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "TORCHELASTIC_RUN_ID": secrets.token_hex(8),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    return [{**defaults, **base, **job, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc)]


def _part_of_job(nproc: int, node: Launch) -> list[dict[str, str]]:
    size, first_local = node.size * nproc, (node.local_rank or 0) * nproc
    job = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size if node.one_host else nproc,
        "GROUP_RANK": node.rank,
        "MASTER_ADDR": node.hosts[0] if len(node.hosts) == 1 else "",  # then the ranks look for it as we would
        "MASTER_PORT": node.port,
        "TORCHELASTIC_RUN_ID": node.job,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    places = [{"RANK": node.rank * nproc + number, "LOCAL_RANK": first_local + number} for number in range(nproc)]
    return [{name: str(value) for name, value in {**job, **place}.items()} for place in places]


def _may_use_ascend(base: Mapping[str, str]) -> bool:
    """If not, MindSpore should run each op at once. A script may run its first op before our backend can say so."""
    return os.path.exists("/dev/davinci_manager") or "ASCEND_HOME_PATH" in base


def _start(supervisor: Supervisor, command: list[str], environment: dict[str, str]) -> None:
    reader, writer = multiprocessing.Pipe(duplex=False)
    # A background group is stopped when it reads the terminal, as a debugger does. Another session is not.
    on_terminal = os.isatty(0)
    try:
        with writer:
            process = subprocess.Popen(
                command,
                env={**environment, reports.VARIABLE: f"{os.getpid()}:{writer.fileno()}"},
                stdin=subprocess.DEVNULL if supervisor.ranks else None,
                pass_fds=[writer.fileno()],
                start_new_session=on_terminal,
                preexec_fn=None if on_terminal else os.setpgrp,
            )
    except OSError as error:
        raise UsageError(f"Cannot start {command[0]!r}: {error.strerror}.") from None
    supervisor.add(process.pid, process.poll, reader)


def _show_failure(rank: Rank, environments: list[dict[str, str]]) -> int:
    assert rank.failure
    sys.stderr.write(rank.failure.text)
    # A usage error is one line, and a timeout has named the ranks at fault.
    if not (rank.failure.text and rank.failure.status == 2) and not rank.failure.text.startswith(reports.TIMEOUT):
        end = replace(rank, number=int(environments[rank.number]["RANK"])).describe_end()
        others = "; the other ranks were stopped" if len(environments) > 1 else ""
        print(f"hyper-parallel: {end}{others}.", file=sys.stderr)
    return rank.failure.status


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
