"""JSON messages, one to a line, between a rank's monitor and the coordinator."""

from __future__ import annotations

import json
import socket
import threading
from typing import Any

MAX_MESSAGE_BYTES = 64 << 20


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(10)  # a peer that stops reading must not block the thread that keeps the time
        self.socket = connection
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
