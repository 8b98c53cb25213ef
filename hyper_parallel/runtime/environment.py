"""Reads this process's place in the job from the variables that its launcher has set."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import socket
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from hyper_parallel.transport.access import is_loopback

_MOST_HOSTS = 100_000
# The prefixes of _RANK and _SIZE, and the names of the local rank and size: Open MPI, MVAPICH, MPICH and Intel MPI.
_MPI = (
    ("OMPI_COMM_WORLD", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int | None = 0  # None leaves it to the meeting, which sees every rank's host
    one_host: bool = True  # for certain
    hosts: tuple[str, ...] = ("127.0.0.1",)  # rank 0 is on one of these, as this host spells them
    port: int = 0  # the launcher's own
    job: str = ""  # tells this job from others at the same port. All hosts must agree on it
    is_open: bool = False  # whether anyone who reaches that port can join the launcher's own rendezvous


def read_launch(environ: Mapping[str, str]) -> Launch:
    """That of the innermost launcher, else a world of one."""
    if "RANK" in environ:
        _check_covers_all_tasks(environ)
        return _torchrun(environ)
    launch = _msrun(environ) if "MS_WORKER_NUM" in environ else _tasks(environ)
    if launch is None and "PET_NODE_RANK" in environ:
        launch = _kubeflow(environ)
    if launch is None:
        return _torchrun(environ) if "WORLD_SIZE" in environ else _alone(environ)
    if (size := _number(environ, "WORLD_SIZE", launch.size)) != launch.size:
        raise ValueError(
            f"WORLD_SIZE is {size} and RANK is not set, but the launcher has started {launch.size} processes. Start "
            "one for each rank, or unset WORLD_SIZE."
        )
    return launch


def read_nodes(environ: Mapping[str, str]) -> Launch:
    """This process's place among the copies that a scheduler has started, each to start ranks of its own."""
    if "TORCHELASTIC_RUN_ID" in environ or "MS_WORKER_NUM" in environ or "SLURM_PTY_PORT" in environ:
        return Launch()  # it was called by a rank, or typed into one task's shell
    if launch := _kubeflow(environ):  # whose WORLD_SIZE counts ranks, and RANK pods
        return launch
    tasks = _tasks(environ)
    if tasks and tasks.size > 1:
        return tasks
    return _torchrun(environ) if _names_a_job(environ) else Launch()


def is_bare(environ: Mapping[str, str]) -> bool:
    """Whether no launcher shows, so that RANK and WORLD_SIZE were set by hand or are left over."""
    signs = ("TORCHELASTIC_RUN_ID", "MS_WORKER_NUM", "PET_NODE_RANK")
    return not any(name in environ for name in signs) and _task_count(environ) == 1


def stray_variables(environ: Mapping[str, str]) -> list[str]:
    """RANK and WORLD_SIZE, where they describe no job that could be joined."""
    is_stray = is_bare(environ) and not _names_a_job(environ)
    return [name for name in ("RANK", "WORLD_SIZE") if is_stray and name in environ]


def strands_late_hosts(environ: Mapping[str, str], parent: Sequence[str]) -> bool:
    """Whether torchrun, with the command line `parent`, takes a range of hosts and shares its store with the ranks.

    Its agents announce that store in their first round only, so a host that joins later waits for it in vain.
    """
    given = re.search(r" --nnodes?[= ](\S+)", " ".join(parent))
    least, _, most = (given[1] if given else environ.get("PET_NNODES", "")).partition(":")
    return environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and most not in ("", least)


def is_relayed(environ: Mapping[str, str]) -> bool:
    """Whether a terminal on stdout may be the launcher's own, with a log file behind it."""
    return bool(_mpi_names(environ)) or (_is_srun(environ) and "SLURM_PTY_PORT" not in environ)


def _names_a_job(environ: Mapping[str, str]) -> bool:
    return "RANK" in environ and "WORLD_SIZE" in environ and bool(environ.get("MASTER_ADDR"))


def _task_count(environ: Mapping[str, str]) -> int:
    if "MS_WORKER_NUM" in environ:
        return _number(environ, "MS_WORKER_NUM")
    if names := _mpi_names(environ):
        return _number(environ, f"{names[0]}_SIZE", 1)
    return _number(environ, "SLURM_STEP_NUM_TASKS") if _is_srun(environ) and "SLURM_PTY_PORT" not in environ else 1


def _check_covers_all_tasks(environ: Mapping[str, str]) -> None:
    # The first is set by torchrun, our launcher and `spawn`; the second where accelerate starts ranks without torchrun.
    if "TORCHELASTIC_RUN_ID" in environ or "FORK_LAUNCHED" in environ:
        return
    if (size := _place(environ, "RANK", "WORLD_SIZE")[1]) < (tasks := _task_count(environ)):
        raise ValueError(
            f"WORLD_SIZE is {size}, but the launcher has started {tasks} processes, which would run as separate jobs. "
            "Unset RANK and WORLD_SIZE. For separate jobs, start each with `hyper-parallel run --standalone`."
        )


def _torchrun(environ: Mapping[str, str]) -> Launch:
    """Our launcher and Kubeflow set the same variables, and so do scripts under other launchers."""
    rank, size = _place(environ, "RANK", "WORLD_SIZE")
    local_rank = _number(environ, "LOCAL_RANK") if environ.get("LOCAL_RANK") else None
    if size == 1:
        return Launch(rank, size, local_rank)
    one_host = _number(environ, "LOCAL_WORLD_SIZE", 0) == size
    if not (environ.get("MASTER_ADDR") and environ.get("MASTER_PORT")) and (outer := _tasks(environ)):
        return replace(outer, rank=rank, size=size, local_rank=local_rank, one_host=one_host or outer.one_host)
    host, port = _text(environ, "MASTER_ADDR"), read_port(environ, "MASTER_PORT")
    # TORCHELASTIC_RESTART_COUNT is no part of the job's name: each host keeps a count of its own.
    job = environ.get("TORCHELASTIC_RUN_ID", "")
    is_open = "TORCHELASTIC_MAX_RESTARTS" in environ or not (_is_srun(environ) or _mpi_names(environ))
    return Launch(rank, size, local_rank, one_host, (host,), port, job, is_open)


def _kubeflow(environ: Mapping[str, str]) -> Launch | None:
    """The variables that it sets for a torchrun in each pod."""
    if environ.get("PET_NNODES", "1") in ("1", "1:1"):
        return None
    least, _, most = environ["PET_NNODES"].partition(":")
    if most not in ("", least) or "PET_NODE_RANK" not in environ:
        raise ValueError("PET_NNODES describes an elastic job, whose pods have no fixed ranks. Start it with torchrun.")
    rank, size = _place({**environ, "PET_NNODES": least}, "PET_NODE_RANK", "PET_NNODES")
    prefix = "PET_" if "PET_MASTER_ADDR" in environ else ""
    host, port = _text(environ, f"{prefix}MASTER_ADDR"), read_port(environ, f"{prefix}MASTER_PORT")
    return Launch(rank, size, None, False, (host,), port, is_open=True)


def _msrun(environ: Mapping[str, str]) -> Launch:
    rank, size = _place(environ, "RANK_ID" if "RANK_ID" in environ else "MS_NODE_ID", "MS_WORKER_NUM")
    host, port = _text(environ, "MS_SCHED_HOST"), read_port(environ, "MS_SCHED_PORT")
    local_rank = _number(environ, "DEVICE_ID") if environ.get("DEVICE_ID") else None
    return Launch(rank, size, local_rank, False, (host,), port)


def _tasks(environ: Mapping[str, str]) -> Launch | None:
    """Of mpirun or srun. In an allocation mpirun starts its daemons by srun, and `srun --mpi=pmi2` sets PMI_RANK."""
    names = _mpi_names(environ)
    if names and (names[1] in environ or not _is_srun(environ)):
        return _mpirun(environ, *names)
    return _slurm(environ) if _is_srun(environ) else None


def _is_srun(environ: Mapping[str, str]) -> bool:
    return "SLURM_STEP_NUM_TASKS" in environ and "SLURM_PROCID" in environ  # a batch script has only the second


def _mpi_names(environ: Mapping[str, str]) -> tuple[str, str, str] | None:
    return next((names for names in _MPI if f"{names[0]}_RANK" in environ), None)


def _mpirun(environ: Mapping[str, str], prefix: str, local_rank: str, local_size: str) -> Launch:
    rank, size = _place(environ, f"{prefix}_RANK", f"{prefix}_SIZE")
    local = _number(environ, local_rank) if environ.get(local_rank) else None
    host, job = environ.get("MASTER_ADDR"), environ.get("PMIX_NAMESPACE", "")
    port = read_port(environ, "MASTER_PORT", 20000 + zlib.crc32(os.fsencode(job)) * 2 % 10000 if job else 29500)
    if _number(environ, local_size, 0 if host else size) == size:
        return Launch(rank, size, local, port=port, job=job or _pmi_server(environ))
    if not host:
        option = "-x MASTER_ADDR=HOST" if prefix.startswith("OMPI") else "-genv MASTER_ADDR HOST"
        raise ValueError(
            f"mpirun has started {size} ranks on several hosts, and does not tell them which has rank 0. Name it with "
            f"`mpirun {option}`."
        )
    return Launch(rank, size, local, False, (host,), port, job)


def _pmi_server(environ: Mapping[str, str]) -> str:
    """MPICH gives a job no name, but all its ranks on a host hold a socket to one process."""
    with (
        contextlib.suppress(OSError, ValueError, KeyError, AttributeError, OverflowError),
        socket.fromfd(int(environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as link,
    ):
        return f"mpirun {struct.unpack('iII', link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]}"
    return environ.get("PMI_PORT", "")


def _slurm(environ: Mapping[str, str]) -> Launch:
    rank, size = _place(environ, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    job, step = _number(environ, "SLURM_JOB_ID"), _number(environ, "SLURM_STEP_ID", 0)
    port = read_port(environ, "MASTER_PORT", 20000 + (job * 7 + step) * 2 % 10000)
    one_host = _number(environ, "SLURM_STEP_NUM_NODES", 0) == 1
    if host := environ.get("MASTER_ADDR"):
        hosts: tuple[str, ...] = (host,)
    else:
        # Every distribution but this puts the first task on the first node, and no variable says where this puts it.
        most = _MOST_HOSTS if "arbitrary" in environ.get("SLURM_DISTRIBUTION", "") else 1
        hosts = tuple(dict.fromkeys(itertools.islice(hosts_in(_text(environ, "SLURM_STEP_NODELIST")), most)))
    if not hosts:
        raise ValueError(f"SLURM_STEP_NODELIST names no host: {environ['SLURM_STEP_NODELIST']!r}.")
    return Launch(rank, size, _number(environ, "SLURM_LOCALID", 0), one_host, hosts, port, f"{job}.{step}")


def hosts_in(node_list: str) -> Iterator[str]:
    """Those of a Slurm list such as "gpu[03-07,11],cpu1"."""
    for entry in re.findall(r"(?:[^,\[\]\s]|\[[\d,-]+\])+", node_list):
        yield from _expanded(entry)


def _expanded(entry: str) -> Iterator[str]:
    if not (found := re.fullmatch(r"(.*?)\[(.*?)\](.*)", entry)):
        yield entry
        return
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", found[2]):
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{found[1]}{number:0{len(first)}}{rest}" for rest in _expanded(found[3]))


def _alone(environ: Mapping[str, str]) -> Launch:
    for name in ("PMIX_RANK", "PMI_ID"):
        if environ.get(name, "0") != "0":
            raise ValueError(
                f"{name} makes this process one of several, but its launcher does not say of how many. Set RANK, "
                "WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or use mpirun, srun or torchrun."
            )
    return Launch()


def may_be_one_host(launch: Launch) -> bool:
    """Rank 0's own host may well call it localhost, in a job on many."""
    return launch.one_host or all(map(is_loopback, launch.hosts))


def read_port(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    port = _number(environ, name, default)
    if port > 65535:
        raise ValueError(f"{name} must be a port number, 65535 at most, not {port}.")
    return port


def _place(environ: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _number(environ, rank_name), _number(environ, size_name)
    if rank >= size:
        raise ValueError(f"The environment makes this rank {rank} of {size}. Check {rank_name} and {size_name}.")
    return rank, size


def _text(environ: Mapping[str, str], name: str) -> str:
    if not environ.get(name):
        raise ValueError(
            f"{name} is not set, though other variables of a launcher are. Set it, or start the ranks with "
            "`hyper-parallel run --nproc N`, torchrun, msrun, mpirun or srun."
        )
    return environ[name]


def _number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    if default is not None and not environ.get(name):
        return default
    text = _text(environ, name)
    if not text.strip().isdecimal():
        raise ValueError(f"{name} must be a whole number, 0 or more, not {text!r}.")
    return int(text)
