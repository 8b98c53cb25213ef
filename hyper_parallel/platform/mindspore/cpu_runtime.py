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
    ranks = _number("LOCAL_WORLD_SIZE", "WORLD_SIZE", "MS_WORKER_NUM", "SLURM_STEP_NUM_TASKS") or 1
    threads = _number("OMP_NUM_THREADS") or (max(1, usable_cores() // ranks) if ranks > 1 else None)
    if threads:
        _suggest_threads(threads)
    rank = _number("LOCAL_RANK", "DEVICE_ID", "SLURM_LOCALID")
    if threads == 1 and ranks > 1 and rank is not None:
        # Two idle threads of each rank spin. They yield to their own rank, but push another off its core.
        bind_to_core(rank, ranks)


def _suggest_threads(count: int) -> None:
    """Set the number of kernel threads, but leave the script the one call to `threads_num` that MindSpore allows."""
    if private.RuntimeConf.get_instance().is_op_threads_num_configured():
        return
    mindspore.device_context.cpu.op_tuning.threads_num(count)
    is_configured = vars(private.RuntimeConf)["is_op_threads_num_configured"]

    def not_yet(_: object) -> bool:
        private.RuntimeConf.is_op_threads_num_configured = is_configured
        return False

    private.RuntimeConf.is_op_threads_num_configured = not_yet


def _number(*names: str) -> int | None:
    """The first of these variables that holds a whole number."""
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), None)
