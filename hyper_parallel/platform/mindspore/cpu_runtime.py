"""Sets MindSpore up for the CPU. Its defaults suit one process that feeds an accelerator."""

from __future__ import annotations

import os

import mindspore

from hyper_parallel.platform.mindspore import private
from hyper_parallel.transport.cores import bind_to_core, usable_cores


def tune_cpu_runtime() -> None:
    """MindSpore reads these settings at its first op, and ignores them afterwards."""
    if os.environ.get("HYPER_PARALLEL_TUNE_CPU") == "0" or private.device_target() != "CPU":
        return
    mindspore.runtime.launch_blocking()  # handing each op through three threads makes a small step 7 times slower
    ranks, threads = _local_ranks(), kernel_threads()
    if threads:
        _suggest_threads(threads)
    rank = _number("LOCAL_RANK", "DEVICE_ID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    if threads == 1 and ranks > 1 and rank is not None:
        # A script may still ask for threads, which spin when idle. They yield to their own rank, but not to another.
        bind_to_core(rank, ranks)


def kernel_threads() -> int | None:
    """This rank's share of the cores, or None if it has all of several."""
    ranks, cores = _local_ranks(), usable_cores()
    return _number("OMP_NUM_THREADS") or (max(1, cores // ranks) if ranks > 1 or cores == 1 else None)


def _local_ranks() -> int:
    mpirun = "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
    return _number("LOCAL_WORLD_SIZE", *mpirun, "WORLD_SIZE", "MS_WORKER_NUM", "SLURM_STEP_NUM_TASKS") or 1


def _suggest_threads(count: int) -> None:
    """Set the number of kernel threads, unless the script has."""
    settings = private.RuntimeConf.get_instance()
    if settings.is_op_threads_num_configured():
        return
    if count == 1 and not settings.is_dispatch_threads_num_configured():
        # `threads_num(1)` gives a pool of two, which spin after each product or sum. A pool of one is never woken,
        # since the caller then runs the kernel itself.
        settings.set_dispatch_threads_num(1)
        _allow_once_more("is_dispatch_threads_num_configured")
        count = 0
    settings.set_op_threads_num(count)
    _allow_once_more("is_op_threads_num_configured")


def _allow_once_more(check: str) -> None:
    """MindSpore allows one call for each setting. This leaves that call to the script."""
    is_configured = vars(private.RuntimeConf)[check]

    def not_yet(_: object) -> bool:
        setattr(private.RuntimeConf, check, is_configured)
        return False

    setattr(private.RuntimeConf, check, not_yet)


def _number(*names: str) -> int | None:
    """The first of these variables that holds a whole number."""
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), None)
