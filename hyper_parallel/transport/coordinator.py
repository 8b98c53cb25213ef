"""A thread on rank 0 through which ranks meet, swap small values and learn of each other's failures."""

from __future__ import annotations

import contextlib
import hmac
import selectors
import socket
import threading
import time
from collections import Counter, defaultdict
from typing import Any

from hyper_parallel.transport.divergence import DivergenceDetector, Failure
from hyper_parallel.transport.wire import Wire, close_on_fork, name_ranks

_REVIEW_SECONDS = 0.1


class Coordinator:
    def __init__(self, host: str, port: int, token: str, size: int, timeout: float) -> None:
        self._listener = close_on_fork(socket.create_server((host, port), backlog=max(128, size)))
        self.port: int = self._listener.getsockname()[1]
        self._token, self._size, self._timeout = token, size, timeout
        self._detector = DivergenceDetector(timeout)
        self._ranks: dict[Wire, int] = {}
        self._hosts: dict[int, str] = {}
        self._groups: dict[tuple[int, int], tuple[int, ...]] = {}
        self._values: dict[str, str] = {}
        self._fetchers: defaultdict[str, list[Wire]] = defaultdict(list)
        self._arrivals: Counter[str] = Counter()
        self._verdict: Failure | None = None
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._running = True
        self._thread = threading.Thread(target=self._serve, name="hyper_parallel coordinator", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._running = False
        self._thread.join()

    def _serve(self) -> None:
        started = reviewed = time.monotonic()
        running = True
        while running:
            running = self._running  # one more round, for what rank 0 said just before it left
            for key, _ in self._selector.select(_REVIEW_SECONDS if running else 0):
                if key.data is None:
                    with contextlib.suppress(OSError):
                        wire = Wire(self._listener.accept()[0], self._timeout)
                        self._selector.register(wire.socket, selectors.EVENT_READ, wire)
                else:
                    self._read(key.data)
            if time.monotonic() - reviewed > _REVIEW_SECONDS:
                reviewed = time.monotonic()
                self._rule(self._detector.review())
                if len(self._hosts) < self._size and reviewed - started > self._timeout:
                    missing = name_ranks([rank for rank in range(self._size) if rank not in self._hosts])
                    self._rule(Failure("timeout", f"{missing} did not join in {self._timeout:g} s. Did they start?"))
        for key in list(self._selector.get_map().values()):
            (key.data.socket if key.data else self._listener).close()
        self._selector.close()

    def _read(self, wire: Wire) -> None:
        try:
            for kind, *fields in wire.receive():
                if wire in self._ranks:
                    self._handle(wire, self._ranks[wire], kind, fields)
                else:
                    self._admit(wire, *fields)
        except (OSError, ValueError, TypeError, RecursionError):
            self._selector.unregister(wire.socket)
            wire.socket.close()
            rank = self._ranks.pop(wire, None)
            if rank is not None and rank not in self._detector.finished:
                self._rule(Failure("lost", wire.why_lost(rank)))

    def _admit(self, wire: Wire, token: str, rank: int, size: int, host: str) -> None:
        if not hmac.compare_digest(token, self._token):
            raise ValueError("not one of this job's ranks")
        self._ranks[wire] = rank
        if self._verdict:
            wire.send("verdict", *self._verdict)
        elif size != self._size:
            self._rule(Failure("lost", f"rank {rank} expects {size} ranks but rank 0 expects {self._size}."))
        elif rank in self._hosts:
            self._rule(Failure("lost", f"two processes claim to be rank {rank}. Give each its own RANK."))
        else:
            self._hosts[rank] = host
            if len(self._hosts) == size:
                self._tell_all("value", "hosts", str(len(set(self._hosts.values()))))

    def _handle(self, wire: Wire, rank: int, kind: str, fields: list[Any]) -> None:
        if kind == "group":
            self._groups[rank, fields[0]] = tuple(fields[1])
        elif kind == "steps":
            self._rule(self._detector.report(rank, self._groups[rank, fields[0]], fields[1]))
        elif kind == "publish":
            self._values[fields[0]] = fields[1]
            for fetcher in self._fetchers.pop(fields[0], []):
                with contextlib.suppress(OSError):
                    fetcher.send("value", *fields)
        elif kind == "fetch":
            if fields[0] in self._values:
                wire.send("value", fields[0], self._values[fields[0]])
            else:
                self._fetchers[fields[0]].append(wire)
        elif kind == "forget":
            self._values.pop(fields[0], None)
        elif kind == "arrive":
            self._arrivals[fields[0]] += 1
            if self._arrivals[fields[0]] == self._size:
                del self._arrivals[fields[0]]
                self._tell_all("value", fields[0], "")
        elif kind == "verdict":
            self._rule(self._detector.review() or Failure(*fields))
        elif kind == "finished":
            self._detector.finished.add(rank)
            self._rule(self._detector.review())
            if rank == 0:  # from now on a closed connection is no failure
                self._tell_all("value", "goodbye", "")
            if len(self._detector.finished) == self._size:
                self._tell_all("value", "finished", "")

    def _rule(self, failure: Failure | None) -> None:
        if failure and not self._verdict:
            self._verdict = failure
            self._tell_all("verdict", *failure)

    def _tell_all(self, kind: str, *fields: object) -> None:
        for wire in self._ranks:
            with contextlib.suppress(OSError):
                wire.send(kind, *fields)
