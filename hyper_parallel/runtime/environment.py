"""Reads this process's place in the job from the variables that its launcher has set."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    one_host: bool = True
    host: str = "127.0.0.1"  # rank 0's, as the others reach it
    port: int = 0  # the launcher's own
    job: str = ""  # tells this job from others at the same address


def read_launch(environ: Mapping[str, str]) -> Launch:
    """torchrun's variables (which our launcher also sets), else msrun's, else Slurm's, else a world of one."""
    if "WORLD_SIZE" in environ or "RANK" in environ:
        return _torchrun(environ)
    if "MS_WORKER_NUM" in environ:
        return _msrun(environ)
    if "SLURM_STEP_NUM_TASKS" in environ and "SLURM_PROCID" in environ:  # set by srun, not in a batch script
        return _slurm(environ)
    return Launch()


def _torchrun(environ: Mapping[str, str]) -> Launch:
    rank, size = _place(environ, "RANK", "WORLD_SIZE")
    local_rank = _number(environ, "LOCAL_RANK", rank)
    if size == 1:
        return Launch(rank, size, local_rank)
    host, port = _text(environ, "MASTER_ADDR"), read_port(environ, "MASTER_PORT")
    one_host = _number(environ, "LOCAL_WORLD_SIZE", 0) == size or host in _LOOPBACK_NAMES
    job = f"{environ.get('TORCHELASTIC_RUN_ID', '')}/{environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
    return Launch(rank, size, local_rank, one_host, host, port, job)


def _msrun(environ: Mapping[str, str]) -> Launch:
    rank, size = _place(environ, "RANK_ID" if "RANK_ID" in environ else "MS_NODE_ID", "MS_WORKER_NUM")
    host, port = _text(environ, "MS_SCHED_HOST"), read_port(environ, "MS_SCHED_PORT")
    return Launch(rank, size, _number(environ, "DEVICE_ID", rank), host in _LOOPBACK_NAMES, host, port)


def _slurm(environ: Mapping[str, str]) -> Launch:
    rank, size = _place(environ, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    job, step = _number(environ, "SLURM_JOB_ID"), _number(environ, "SLURM_STEP_ID", 0)
    host = environ.get("MASTER_ADDR") or first_host(_text(environ, "SLURM_STEP_NODELIST"))
    port = read_port(environ, "MASTER_PORT", 20000 + (job * 7 + step) * 2 % 10000)
    one_host = _number(environ, "SLURM_STEP_NUM_NODES", 0) == 1
    return Launch(rank, size, _number(environ, "SLURM_LOCALID", 0), one_host, host, port, f"{job}.{step}")


def first_host(node_list: str) -> str:
    """The first host of a Slurm list such as "gpu[03-07,11],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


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
            "`hyper-parallel run --nproc N`, torchrun, msrun or srun."
        )
    return environ[name]


def _number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    if default is not None and not environ.get(name):
        return default
    text = _text(environ, name)
    if not text.strip().isdecimal():
        raise ValueError(f"{name} must be a whole number, 0 or more, not {text!r}.")
    return int(text)
