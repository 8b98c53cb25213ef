"""The cores that the ranks of a host share."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

_before_binding: list[int] = []


def usable_cores() -> int:
    """The cores that this process was given, or its container's quota if that is less."""
    cores = len(_given_cores()) or os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def bind_to_core(rank: int, ranks: int) -> None:
    """Keep this process on a core of its own, if there is exactly one for each rank."""
    cores = _given_cores()
    if rank < ranks == len(cores):
        _before_binding[:] = cores
        with contextlib.suppress(OSError):
            for thread in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread), [cores[rank]])


def _given_cores() -> list[int]:
    return list(_before_binding) or (sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [])
