"""The gloo transport, and what else we borrow from torch.distributed. Imported only when needed: it loads torch."""

from __future__ import annotations

import base64
import contextlib
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hyper_parallel.transport.api import Channel, Message, Wait
from hyper_parallel.transport.direct import DirectChannel
from hyper_parallel.transport.monitor import Monitor

_TAGS = 2**31 - 1  # gloo's tags are 31 bits wide; the last one is kept for `abort`
_NEVER = timedelta(days=365)  # the monitor keeps the time


class GlooTransport:
    """One gloo context of our own for all ranks. Groups are told apart by their tags."""

    def __init__(self, monitor: Monitor, one_host: bool) -> None:
        self._rank, self._size = monitor.rank, monitor.size
        self._store = _MonitorStore(monitor)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = _NEVER, 1
        with _batch_scheduling():
            if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
                options._devices = [gloo.create_device(interface=interface.split(",")[0])]
            else:
                options._devices = [gloo.create_device(hostname="127.0.0.1" if one_host else monitor.own_address)]
            self._gloo = gloo(self._store, self._rank, self._size, options)

    def channel(self, ranks: tuple[int, ...]) -> Channel:
        return DirectChannel(self, ranks, self._rank)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Wait:
        # Where gloo's thread shares our core, let it read which receives are posted: a send then needs no handshake.
        os.sched_yield()
        works = [
            # gloo aborts the process when sizes differ, so the size is part of what must match.
            post([torch.from_numpy(array.view(np.uint8))], peer, hash((tag, array.nbytes)) % _TAGS)
            for post, messages in ((self._gloo.recv, receives), (self._gloo.send, sends))
            for peer, array, tag in messages
            if array.size
        ]

        def wait() -> None:
            for work in works:
                work.wait()

        return wait

    def abort(self) -> None:
        # A receive that times out is the only way to make gloo close its connections and wake other waiters.
        for peer in range(self._size):
            if peer != self._rank:
                with contextlib.suppress(RuntimeError):
                    self._gloo.recv([torch.empty(1)], peer, _TAGS).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self.abort()


class _MonitorStore(dist.Store):  # type: ignore[name-defined,misc]
    """Lets gloo swap addresses through our coordinator, so that it opens no port for a store of its own."""

    def __init__(self, monitor: Monitor) -> None:
        super().__init__()
        self._monitor = monitor

    def set(self, key: str, value: Any) -> None:
        self._monitor.publish(f"gloo/{key}", base64.b64encode(value).decode())

    def get(self, key: str) -> bytes:
        return base64.b64decode(self._monitor.fetch(f"gloo/{key}", "connecting over gloo"))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads started inside do not preempt on waking. Otherwise gloo's spins for 4 ms on a lock that ours holds."""
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def running_group() -> tuple[int, int, object] | None:
    """Rank, size and store of the user's own torch.distributed group, if one is running."""
    if not dist.is_initialized():
        return None
    get_store: Any = dist.distributed_c10d._get_default_store
    return dist.get_rank(), dist.get_world_size(), get_store()


def ranks_of(group: object) -> list[int] | None:
    """The global ranks of a torch.distributed process group, or None for any other object."""
    return dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else None


def agent_store(host: str, port: int, timeout: float) -> object:
    """The store that torchrun keeps for its workers."""
    return dist.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=timeout))  # type: ignore[attr-defined]
