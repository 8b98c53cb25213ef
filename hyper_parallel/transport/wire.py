"""JSON messages, one to a line, between a rank's monitor and the coordinator."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import select
import socket
import termios
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar

from hyper_parallel.errors import listed

# A JSON object from a file or another rank. Whoever reads it checks its values.
Json: TypeAlias = dict[str, Any]

_MOST_FROM_STRANGERS = 2048  # bytes in a message, until the peer has proved itself
_BULK_BYTES = 1 << 14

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


def line(kind: str, *fields: object) -> bytes:
    return json.dumps([kind, *fields]).encode() + b"\n"


class Wire:
    """It never blocks, so a peer that stops reading cannot hold up the thread that keeps the time."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self._silence, self._cut = int(min(60, max(5, timeout / 10))), False
        self.socket = close_on_fork(connection)
        # The peer's kernel answers these probes however busy the peer is, so only a dead host or link is silent.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        third = self._silence // 3
        self._set(TCP_KEEPIDLE=third, TCP_KEEPINTVL=2, TCP_KEEPCNT=third + 1, TCP_USER_TIMEOUT=1000 * self._silence)
        self._set(TCP_NODELAY=1)
        connection.setblocking(False)
        self.is_trusted = False
        self.unsent: deque[memoryview] = deque()
        self._unread = bytearray()
        self._in_bulk = False
        self._sending = threading.Lock()

    def send(self, kind: str, *fields: object) -> None:
        self.send_line(line(kind, *fields))

    def send_line(self, data: bytes) -> None:
        """What the socket does not take stays in `unsent`, for `flush`."""
        with self._sending:
            # The limit on unanswered data also cuts off a suspended peer whose buffer is full, so bulk goes without.
            in_bulk = len(data) > _BULK_BYTES or (self._in_bulk and self._is_sending())
            if in_bulk != self._in_bulk:
                self._in_bulk = in_bulk
                self._set(TCP_USER_TIMEOUT=0 if in_bulk else 1000 * self._silence)
            self.unsent.append(memoryview(data))
        self.flush()

    def flush(self) -> None:
        with self._sending, self._noting_a_cut(), contextlib.suppress(BlockingIOError):
            while self.unsent:
                if rest := self.unsent[0][self.socket.send(self.unsent[0]) :]:
                    self.unsent[0] = rest
                else:
                    self.unsent.popleft()

    def wait(self, seconds: float, *, to_read: bool = True) -> bool:
        """Send more of `unsent` if there is room within `seconds`. True if there is something to `receive`."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN * to_read | select.POLLOUT * bool(self.unsent))
        events = sum(events for _, events in poll.poll(1000 * seconds))
        if events & select.POLLOUT:
            with contextlib.suppress(OSError):  # reading notices a closed connection
                self.flush()
        return bool(events & ~select.POLLOUT)

    def receive(self) -> list[list[Any]]:
        """The messages completed by one read. Raises OSError at the end of the stream, ValueError on nonsense."""
        try:
            with self._noting_a_cut():
                data = self.socket.recv(1 << 18 if self.is_trusted else _MOST_FROM_STRANGERS)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionResetError("the connection was closed")
        self._unread += data
        if not self.is_trusted and len(self._unread) > _MOST_FROM_STRANGERS:
            raise ValueError("the message is too long")
        if b"\n" not in data:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(each) for each in lines]

    def why_lost(self, peer: int) -> str:
        """Once the connection has ended with no goodbye."""
        if self._cut:
            return f"rank {peer} has not answered for {self._silence} s: its host is down, or the network to it is cut."
        return f"rank {peer} failed or was killed. Its own output names the cause."

    def _set(self, **options: int) -> None:
        for name, value in options.items():
            if hasattr(socket, name):
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def _is_sending(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return bool(self.unsent) or any(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))
        return False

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
