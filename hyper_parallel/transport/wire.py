"""JSON messages, one to a line, between a rank's monitor and the coordinator."""

from __future__ import annotations

import json
import os
import socket
import threading
import weakref
from typing import Any, TypeVar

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
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(10)  # a peer that stops reading must not block the thread that keeps the time
        self.socket = close_on_fork(connection)
        self._unread = b""
        self._sending = threading.Lock()

    def send(self, kind: str, *fields: Any) -> None:
        with self._sending:
            self.socket.sendall(json.dumps([kind, *fields]).encode() + b"\n")

    def receive(self) -> list[list[Any]]:
        """The messages completed by one read. Raises OSError at the end of the stream, ValueError on nonsense."""
        data = self.socket.recv(1 << 18)
        if not data:
            raise ConnectionResetError("the connection was closed")
        *lines, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > MAX_MESSAGE_BYTES:
            raise ValueError("the message is too long")
        return [json.loads(line) for line in lines]


def name_ranks(ranks: list[int]) -> str:
    """'rank 3', or 'ranks 1, 2, 5', cut short for large jobs."""
    shown = ", ".join(map(str, ranks[:16])) + (f" and {len(ranks) - 16} more" if len(ranks) > 16 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
