"""JSON messages, one to a line, between a rank's monitor and the coordinator."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar

from hyper_parallel.errors import listed

# A JSON object from a file or another rank. Whoever reads it checks its values.
Json: TypeAlias = dict[str, Any]

MAX_MESSAGE_BYTES = 64 << 20

C = TypeVar("C")
_ours_alone: weakref.WeakSet[Any] = weakref.WeakSet()


def close_on_fork(connection: C) -> C:
    """Others learn of this rank's death when its connections close, so a forked data loader must not hold them."""
    _ours_alone.add(connection)
    return connection


def _close_in_child() -> None:
    for connection in list(_ours_alone):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)


class Wire:
    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self._silence, self._cut = int(min(60, max(5, timeout / 10))), False
        # The peer's kernel answers these probes however busy the peer is, so only a dead host or link is silent.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        probes = {"TCP_KEEPIDLE": self._silence // 3, "TCP_KEEPINTVL": 2, "TCP_USER_TIMEOUT": 1000 * self._silence}
        for name, value in probes.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(10)  # a peer that stops reading must not block the thread that keeps the time
        self.socket = close_on_fork(connection)
        self._unread = b""
        self._sending = threading.Lock()

    def send(self, kind: str, *fields: object) -> None:
        with self._sending, self._noting_a_cut():
            self.socket.sendall(json.dumps([kind, *fields]).encode() + b"\n")

    def receive(self) -> list[list[Any]]:
        """The messages completed by one read. Raises OSError at the end of the stream, ValueError on nonsense."""
        with self._noting_a_cut():
            data = self.socket.recv(1 << 18)
        if not data:
            raise ConnectionResetError("the connection was closed")
        *lines, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > MAX_MESSAGE_BYTES:
            raise ValueError("the message is too long")
        return [json.loads(line) for line in lines]

    def why_lost(self, peer: int) -> str:
        """Once the connection has ended with no goodbye."""
        if self._cut:
            return f"rank {peer} has not answered for {self._silence} s: its host is down, or the network to it is cut."
        return f"rank {peer} failed or was killed. Its own output names the cause."

    @contextlib.contextmanager
    def _noting_a_cut(self) -> Iterator[None]:
        """The system reports one only once, to whichever call comes first."""
        try:
            yield
        except OSError as error:
            self._cut |= error.errno in (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)
            raise


def name_ranks(ranks: list[int]) -> str:
    """'rank 3', or 'ranks 1, 2, 5', cut short for large jobs."""
    shown = listed(list(map(str, ranks)), most=16)
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
