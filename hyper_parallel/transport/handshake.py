"""How the ranks of one host hand each other their descriptors, once, through the first of them."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import struct
from collections.abc import Callable, Sequence
from typing import TypeVar

from hyper_parallel.transport.clock import TICK, ticks
from hyper_parallel.transport.monitor import Monitor
from hyper_parallel.transport.rendezvous import host_identity

R = TypeVar("R")

_DOING = "setting up shared memory"
_SECONDS = 30.0  # every rank is known to be here by the time we wait on a socket


class NoSharedMemory(Exception):
    """Raised on all the ranks alike, so that they can fall back together."""


def swap_descriptors(monitor: Monitor, ranks: Sequence[int], make: Callable[[], list[int]]) -> dict[int, list[int]]:
    """The descriptors that `make` gives on each of the other ranks."""
    key = f"shm/{monitor.ledger(tuple(ranks)).note(_DOING)}"
    received: dict[int, list[int]] = {}
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as sockets:
        on_failure.callback(_close_all, received)
        name = trouble = ""
        try:
            own = make()
            endpoint = sockets.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            endpoint.settimeout(TICK)
            if monitor.rank == ranks[0]:
                name = f"\0hyper_parallel-{secrets.token_hex(16)}"  # an abstract name leaves no file behind
                endpoint.bind(name)
                endpoint.listen(len(ranks))
        except OSError as error:
            trouble = str(error)
        name = _agree(monitor, ranks, f"{key}/ready", trouble, name)
        try:
            if monitor.rank == ranks[0]:
                _serve(endpoint, ranks, own, received)
            else:
                _patiently(endpoint.connect, name)
                _give(endpoint, monitor.rank, own)
                for _ in ranks[1:]:
                    _take(endpoint, len(own), received)
                _patiently(endpoint.send, b".")
        except OSError as error:
            trouble = str(error)
        sockets.close()
        _agree(monitor, ranks, f"{key}/done", trouble)
        on_failure.pop_all()
    return received


def _patiently(call: Callable[..., R], *arguments: object) -> R:
    """A socket's own timeout would run on while the job is suspended."""
    for _ in ticks(_SECONDS):
        with contextlib.suppress(TimeoutError):
            return call(*arguments)
    raise TimeoutError("timed out")


def _close_all(received: dict[int, list[int]]) -> None:
    for descriptors in received.values():
        for descriptor in descriptors:
            os.close(descriptor)


def _agree(monitor: Monitor, ranks: Sequence[int], key: str, trouble: str, news: str = "") -> str:
    """Raise on all ranks if one had trouble. Otherwise return the first rank's news."""
    if monitor.rank != ranks[0]:
        monitor.publish(f"{key}/{monitor.rank}", f"{trouble}\0{host_identity()}")
    else:
        trouble = trouble and f"rank {monitor.rank}: {trouble}"
        for rank in ranks[1:]:
            theirs, _, host = monitor.fetch(f"{key}/{rank}", _DOING).partition("\0")
            if host != host_identity():
                trouble = f"ranks {monitor.rank} and {rank} are on different hosts"
            elif theirs:
                trouble = trouble or f"rank {rank}: {theirs}"
        monitor.publish(key, f"{trouble}\0{news}")
    trouble, _, news = monitor.fetch(key, _DOING).partition("\0")
    if trouble:
        raise NoSharedMemory(trouble)
    return news


def _serve(listener: socket.socket, ranks: Sequence[int], own: list[int], received: dict[int, list[int]]) -> None:
    with contextlib.ExitStack() as sockets:
        links: dict[int, socket.socket] = {}
        while len(links) < len(ranks) - 1:
            link = sockets.enter_context(_patiently(listener.accept)[0])
            link.settimeout(TICK)
            if _is_this_user(link):
                links[_take(link, len(own), received)] = link
        for rank, link in links.items():
            for owner, descriptors in {ranks[0]: own, **received}.items():
                if owner != rank:
                    _give(link, owner, descriptors)
            _patiently(link.recv, 1)  # one rank at a time: the system limits the descriptors in flight
            link.close()


def _give(link: socket.socket, owner: int, descriptors: list[int]) -> None:
    _patiently(socket.send_fds, link, [b"%d" % owner], descriptors)


def _take(link: socket.socket, count: int, received: dict[int, list[int]]) -> int:
    owner, descriptors = _patiently(receive_descriptors, link, count)
    if not owner:
        raise ConnectionResetError("another rank gave up")
    received[int(owner)] = descriptors
    if len(descriptors) != count:
        raise OSError("too many open files (see `ulimit -n`)")
    return int(owner)


def receive_descriptors(link: socket.socket, most: int) -> tuple[bytes, list[int]]:
    data, descriptors, _, _ = socket.recv_fds(link, 1024, most)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return data, descriptors


def _is_this_user(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
