"""Joins this process to the job's other ranks, and takes it out again."""

from __future__ import annotations

import atexit
import os
import sys
from datetime import timedelta
from pathlib import Path

from hyper_parallel.errors import UsageError
from hyper_parallel.platform import get_platform, set_world_starter
from hyper_parallel.platform.api.device import SHARING
from hyper_parallel.platform.common.transfers import finish_checks, forget_checks
from hyper_parallel.runtime.reports import report_failure, shorten_timeouts
from hyper_parallel.runtime.venue import find_job
from hyper_parallel.transport.rendezvous import meet
from hyper_parallel.transport.trace import VARIABLE as TRACE_VARIABLE
from hyper_parallel.transport.trace import Tracer
from hyper_parallel.transport.world import HOST_TRANSPORTS, World

DEFAULT_TIMEOUT = 600.0
_DEVICE_TRANSPORTS = {"nccl": "cuda", "hccl": "npu"}

_world: World | None = None
_owner = 0  # the process that made it: a forked data loader must not leave the job in its name


def init_process_group(
    transport: str | None = None, *, backend: str | None = None, timeout: float | timedelta | None = None
) -> None:
    """Join the other ranks. The first call that needs them does this by itself, with the defaults.

    It adopts a running torch.distributed group, or reads the environment of torchrun, msrun, mpirun or Slurm, or
    makes a world of one.

    Args:
        transport: How CPU tensors travel (default: `HYPER_PARALLEL_TRANSPORT`, else the fastest that works). Or
            "nccl" or "hccl", to start that library now and not with the first mesh.
        backend: torch.distributed's name for `transport`.
        timeout: How long a rank waits for others (default: `HYPER_PARALLEL_TIMEOUT`, else 600 seconds).
    """
    global _world, _owner
    name = transport_name(transport or backend)
    if _world is not None:
        if timeout is None and (transport or backend) in (None, _world.transport_name):
            return
        raise RuntimeError(
            "The ranks have already started, so it is too late to choose a transport or timeout. Call "
            "init_process_group before anything else that needs ranks, or call destroy_process_group first."
        )
    seconds, shares_devices = timeout_seconds(timeout), _shares_devices()
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        sys.exit(0)  # msrun's extra copy of the script is no rank, and ours meet without it
    launch, venue = find_job(seconds)
    trace = os.environ.get(TRACE_VARIABLE)
    tracer = Tracer(Path(trace).absolute(), launch.rank, launch.size) if trace else None
    shorten_timeouts()
    meeting = meet(venue, launch.rank, launch.size, seconds) if venue else None
    local_rank = launch.local_rank if launch.local_rank is not None else meeting.local_rank if meeting else 0
    _world = World(launch.rank, launch.size, local_rank, meeting, name if name in HOST_TRANSPORTS else None)
    _owner, _world.shares_devices = os.getpid(), shares_devices
    _world.before_close(finish_checks)
    _world.on_close(forget_checks)
    if tracer:
        _world.trace_with(tracer)
    if name in _DEVICE_TRANSPORTS:
        get_platform().comm.attach(_DEVICE_TRANSPORTS[name])


def destroy_process_group() -> None:
    """Leave the job. Meshes and sharded models made so far stop working. An adopted group is left running."""
    _leave(clean=sys.exc_info()[0] is None)


def is_initialized() -> bool:
    return _world is not None


def get_rank() -> int:
    return current_world().rank


def get_world_size() -> int:
    return current_world().size


def barrier() -> None:
    """Return when all ranks have called it. Checks that wait for a device's values raise here at the latest."""
    world = current_world()
    finish_checks()
    if world.size > 1:
        world.monitor.barrier("at a barrier")


def current_world() -> World:
    if _world is None:
        init_process_group()
    assert _world
    return _world


def transport_name(given: str | None) -> str | None:
    name = given or os.environ.get("HYPER_PARALLEL_TRANSPORT") or None
    known = (*HOST_TRANSPORTS, *_DEVICE_TRANSPORTS)
    if name is not None and name not in known:
        source = "init_process_group" if given else "HYPER_PARALLEL_TRANSPORT"
        raise UsageError(f"{source}: unknown transport {name!r}. Use one of {', '.join(known)}.")
    return name


def timeout_seconds(given: float | timedelta | None) -> float:
    value = os.environ.get("HYPER_PARALLEL_TIMEOUT") or DEFAULT_TIMEOUT if given is None else given
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= 1e8:
        raise UsageError(f"The timeout (or HYPER_PARALLEL_TIMEOUT) must be 1e8 seconds at most and over 0: {value!r}.")
    return seconds


def _shares_devices() -> bool:
    if (value := os.environ.get(SHARING) or "0") not in ("0", "1"):
        raise UsageError(f"{SHARING} must be 1 or 0, not {value!r}.")
    return value == "1"


def _leave(*, clean: bool) -> None:
    global _world
    try:
        if _world is not None and os.getpid() == _owner:
            _world.close(clean=clean)
    finally:
        _world = None


@atexit.register
def _leave_at_exit() -> None:
    try:
        _leave(clean=not hasattr(sys, "last_value"))
    except Exception as error:
        # An exception in an exit handler would leave the exit status at 0.
        sys.stdout.flush()
        line = f"{type(error).__name__}: {error}\n"
        if not report_failure(error, line):
            print(line, end="", file=sys.stderr, flush=True)
        os._exit(1)


set_world_starter(current_world)
