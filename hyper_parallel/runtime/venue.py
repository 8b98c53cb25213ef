"""Chooses where the ranks meet, from what their launcher offers."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import sys
import warnings
from pathlib import Path
from typing import Any

from hyper_parallel.runtime.environment import Launch, may_be_one_host, read_launch, read_port, strands_late_hosts
from hyper_parallel.transport.access import is_loopback, is_this_host, named_interface, named_secret
from hyper_parallel.transport.door import Keys
from hyper_parallel.transport.rendezvous import FileBoard, FixedBoard, StoreBoard, Venue

_LIBRARY_INTERFACES = ("NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")
_generations = itertools.count()  # ranks may leave and join again


def find_job(timeout: float) -> tuple[Launch, Venue | None]:
    generation = next(_generations)
    launch, store = _adopted() or (read_launch(os.environ), None)
    if launch.rank == 0 and strands_late_hosts(os.environ, _parents_command()):
        warnings.warn(
            "torchrun's agents may hang when a host joins late or comes back. Export "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 on every host before you start torchrun.",
            stacklevel=2,
        )
    if launch.size == 1:
        return launch, None
    job = f"port {launch.port} ({launch.job}/{generation})"
    secret, (name, address) = named_secret(), named_interface() or ("", "")
    if launch.one_host or is_loopback(address):
        return launch, Venue(FileBoard(job))
    for variable in _LIBRARY_INTERFACES if name else ():
        os.environ.setdefault(variable, f"={name}")  # without the sign it is a prefix
    may_be_local = may_be_one_host(launch)
    # Another job with the same port may have its rank 0 on this host.
    is_here = launch.rank == 0 or store is not None or len(launch.hosts) > 1 or is_this_host(launch.hosts[0])
    local = FileBoard(job) if is_here else None
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and "HYPER_PARALLEL_PORT" not in os.environ
    if store is None and has_agent:
        from hyper_parallel.transport.gloo import agent_store

        store = agent_store(launch.hosts[0], launch.port, timeout)
    if store is not None:
        return launch, Venue(
            local, StoreBoard(store, launch.hosts[0], Keys(job, secret), address), may_be_local, address
        )
    if may_be_local and launch.rank:
        return launch, Venue(local, interface=address)
    port = read_port(os.environ, "HYPER_PARALLEL_PORT", launch.port + 1)
    # A job that said localhost is never opened to strangers. Hosts may disagree on the port that the launcher has.
    keys = Keys(f"{launch.job}/{generation}", secret, b"open" if launch.is_open and not may_be_local else None)
    return launch, Venue(local, FixedBoard(launch.hosts, port, keys, address), may_be_local, address)


def _parents_command() -> list[str]:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")
    return []


def _adopted() -> tuple[Launch, object] | None:
    """The user's own torch.distributed group, and its store."""
    if not sys.modules.get("torch.distributed"):
        return None
    from hyper_parallel.transport.gloo import running_group

    if not (running := running_group()):
        return None
    rank, size, store = running
    innermost: Any = store
    job = innermost.compare_set("hyper_parallel/job", "", secrets.token_hex(16)).decode() if size > 1 else ""
    while hasattr(innermost, "underlying_store"):
        innermost = innermost.underlying_store
    host = os.environ.get("MASTER_ADDR") or getattr(innermost, "host", "")
    one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size) or os.environ.get("GLOO_SOCKET_IFNAME") == "lo"
    local_rank = int(text) if (text := os.environ.get("LOCAL_RANK")) else None
    return Launch(rank, size, local_rank, one_host, (host or "localhost",), job=job), store
