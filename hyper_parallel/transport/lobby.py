"""The part of the coordinator that lets ranks in. It closes for good once all have joined."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import selectors
from collections import Counter, deque
from typing import Any, NamedTuple

from hyper_parallel.errors import CommunicationError
from hyper_parallel.transport.access import is_loopback
from hyper_parallel.transport.clock import awake
from hyper_parallel.transport.divergence import Failure
from hyper_parallel.transport.door import NAME_A_SECRET, Door, Visitor
from hyper_parallel.transport.wire import Wire, name_ranks

_VISIT_SECONDS = 30.0
_SPARE_FILES = 32
_MOST_AT_ONCE = 64


class Seat(NamedTuple):
    """What a rank learns once all have joined."""

    hosts: int
    local_rank: int
    address: str  # of rank 0's host, as other hosts have reached it


class Lobby:
    def __init__(self, selector: selectors.BaseSelector, size: int, timeout: float) -> None:
        self._selector, self._size, self._timeout = selector, size, timeout
        self.new_doors: deque[Door] = deque()  # any thread may add one
        self.without_secret: list[int] = []
        self.is_open = True
        self._doors: list[Door] = []
        self._visitors: dict[Visitor, None] = {}  # the oldest first
        self._hosts: dict[int, str] = {}
        self._address, self._opened_at = "", awake()

    def review(self) -> Failure | None:
        while self.new_doors:
            self._doors.append(door := self.new_doors.popleft())
            if self.is_open:
                self._selector.register(door.listener, selectors.EVENT_READ, door)
            else:
                door.close()
        while self._visitors and awake() - (oldest := next(iter(self._visitors))).came_at > _VISIT_SECONDS:
            self._dismiss(oldest)
        if not self.is_open or awake() - self._opened_at < self._timeout:
            return None
        missing = name_ranks([rank for rank in range(self._size) if rank not in self._hosts])
        refused = next((door.refused for door in self._doors if door.refused), "")
        why = "Did they start? Those on rank 0's host need its TMPDIR."
        if refused:
            why = f"A process on {refused} came with another secret. {NAME_A_SECRET}"
        return Failure("timeout", f"{missing} did not join in {self._timeout:g} s. {why}")

    def accept(self, door: Door) -> Failure | None:
        for _ in range(_MOST_AT_ONCE if self.is_open else 0):
            try:
                visitor = door.accept(self._timeout)
            except OSError as error:
                return self._out_of_files() if error.errno in (errno.EMFILE, errno.ENFILE) else None
            self._visitors[visitor] = None
            self._selector.register(visitor.wire.socket, selectors.EVENT_READ, visitor)
        return None

    def hear(self, visitor: Visitor) -> tuple[Wire, int, Failure | None, list[list[Any]]] | None:
        """Once it joins: its wire, its rank, what is wrong with that, and what else it has said."""
        try:
            messages = visitor.wire.receive() if visitor in self._visitors else []
            for at, (_, *fields) in enumerate(messages):
                if visitor.proved:
                    rank, size, host = fields
                    return visitor.wire, rank, self._seat(visitor, int(rank), size, host), messages[at + 1 :]
                visitor.door.examine(visitor, *fields)
        except (OSError, ValueError, TypeError, RecursionError):
            self._dismiss(visitor)
        return None

    def seats(self) -> list[Seat]:
        """By rank. Empty until all have joined."""
        if len(self._hosts) < self._size:
            return []
        seen: Counter[str] = Counter()
        hosts, seats = len(set(self._hosts.values())), []
        for rank in range(self._size):
            seats.append(Seat(hosts, seen[self._hosts[rank]], self._address))
            seen[self._hosts[rank]] += 1
        return seats

    def close(self) -> None:
        for door in self._doors if self.is_open else ():
            self._selector.unregister(door.listener)
            door.close()
        self.is_open = False
        for visitor in list(self._visitors):
            self._dismiss(visitor)
        self.review()

    def _seat(self, visitor: Visitor, rank: int, size: int, host: str) -> Failure | None:
        if not is_loopback(address := visitor.wire.socket.getsockname()[0]) and address != visitor.address:
            self._address = self._address or address
        del self._visitors[visitor]
        self._selector.unregister(visitor.wire.socket)
        if size != self._size or not 0 <= rank < size:
            return Failure("lost", f"rank {rank} expects {size} ranks but rank 0 expects {self._size}.")
        if rank in self._hosts:
            return Failure("lost", f"two processes claim to be rank {rank}. Give each its own RANK.")
        self._hosts[rank] = host
        if visitor.proved == "open":
            self.without_secret.append(rank)
        return None

    def _dismiss(self, visitor: Visitor) -> None:
        del self._visitors[visitor]
        self._selector.unregister(visitor.wire.socket)
        visitor.wire.socket.close()

    def _out_of_files(self) -> Failure | None:
        if self._visitors:  # idle strangers must not keep the ranks out
            self._dismiss(next(iter(self._visitors)))
            return None
        self.close()
        return Failure("lost", _too_few_files(self._size))


def make_room(size: int) -> None:
    """Raise the limit on open files, for a connection from each rank to us and another to the framework's store."""
    soft, hard = (1 << 20 if limit < 0 else limit for limit in resource.getrlimit(resource.RLIMIT_NOFILE))
    in_use = len(os.listdir("/dev/fd")) if os.path.isdir("/dev/fd") else 0
    if soft < (wanted := in_use + 2 * size + 512):
        with contextlib.suppress(OSError, ValueError):
            highest = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, wanted + soft), highest))
            soft = min(hard, wanted + soft)
    if soft < in_use + size + _SPARE_FILES:
        raise CommunicationError(_too_few_files(size))


def _too_few_files(size: int) -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f"Rank 0 needs a connection to each of {size:,} ranks, but may have only {limit:,} open files. Raise "
        f"`ulimit -n` on its host, the hard limit too, to {2 * size + 1024} or more."
    )
