"""The most memory that this process could ever get: not what is free now, but what no eviction would go beyond."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Limit(NamedTuple):
    key: str  # the same for all processes that share it, and empty if none do
    name: str
    size: int  # in bytes


def host_limits(root: Path = Path("/")) -> list[Limit]:
    """Swap counts. `root` is where /proc and /sys are."""
    host = socket.gethostname()
    # Hosts may share a name, and containers a kernel.
    key = f"{host}/{_text(root / 'proc/sys/kernel/random/boot_id')}"
    try:
        fields = dict(line.split()[:2] for line in _text(root / "proc/meminfo").splitlines())
        memory, swap = (1024 * int(fields[name]) for name in ("MemTotal:", "SwapTotal:"))
    except (KeyError, ValueError):  # as on macOS, whose swap grows while the disk has room
        memory, swap = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), shutil.disk_usage(root).free
    limits = [Limit(key, f"the host {host}" + ", with its swap," * bool(swap), memory + swap)]
    for folder, size in _cgroups(root, swap):
        if size < memory + swap:
            limits.append(Limit(f"{key}/{folder.stat().st_ino}", f"the cgroup of this job on {host}", size))
    if (size := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(Limit("", "a process under this `ulimit -v`", size))
    return limits


def _cgroups(root: Path, swap: int) -> Iterator[tuple[Path, int]]:
    """Those with a limit, from this process's own upwards, in version 2 or 1."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        if ".." in (own := Path(path.lstrip("/"))).parts:  # outside all that can be seen from here
            continue
        for folder in (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents)):
            if (size := _number(folder / ("memory.limit_in_bytes" if controllers else "memory.max"))) is not None:
                both, own_swap = (_number(folder / f"memory.{name}") for name in ("memsw.limit_in_bytes", "swap.max"))
                size += swap if own_swap is None else min(swap, own_swap)
                yield folder, min(size, both or size)


def _number(path: Path) -> int | None:
    return int(text) if (text := _text(path)).isdecimal() else None


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace").strip()
    return ""
