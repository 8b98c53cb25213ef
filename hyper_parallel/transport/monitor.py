"""A rank's link to the coordinator on rank 0, which turns a hang into an error that names the cause.

Every collective is noted in its group's ledger, which costs an append. A thread sends the notes on, and the coordinator
compares those of all ranks. When they differ, a rank dies or a wait runs out, it sends one `Failure` to all. The thread
stores it and calls the transports' `abort`, and the wait that this breaks off raises it. A rank that finds a failure
itself calls `propose`.

What must stay true:
- Noting never blocks or touches the socket, so checking never delays a launch.
- The first failure stays, and every later note and wait raises it.
- A transport's own error first waits a moment for the coordinator's, which knows the cause and not just the symptom.
- Every wait ends without the coordinator too: a closed connection is a failure, and the thread times the waits itself.
- Waits are timed by `clock`, so a job that was suspended as a whole goes on.
"""

from __future__ import annotations

import contextlib
import socket
import sys
import threading
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NoReturn, TypeVar

from hyper_parallel.errors import CommunicationError, RankDivergenceError, RankTimeoutError
from hyper_parallel.transport.blame import SILENT, timed_out
from hyper_parallel.transport.clock import TICK, awake, ticks
from hyper_parallel.transport.coordinator import roll_call_seconds
from hyper_parallel.transport.divergence import Failure, Step, long_wait
from hyper_parallel.transport.rank_sets import everyone, pack
from hyper_parallel.transport.wire import Wire, name_ranks

R = TypeVar("R")

_ERRORS = {"divergence": RankDivergenceError, "timeout": RankTimeoutError, "lost": CommunicationError}
_FAILURE_SECONDS = 2.0  # how long a local failure waits for the coordinator's better explanation
_FAREWELL_SECONDS = 5.0


@lru_cache(maxsize=1 << 16)
def digest(text: str) -> int:
    """A hash of text that is the same in every process."""
    return zlib.crc32(text.encode())


class Ledger:
    """What this rank has done in one group."""

    def __init__(self, monitor: Monitor, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.unsent: deque[Step] = deque()
        self._monitor = monitor
        self._tag = hash(ranks)

    def note(self, doing: str, sizes: int = 0) -> int:
        """Record a step, and return a tag that depends on every step so far."""
        if self._monitor.failure:
            self._monitor.raise_failure()
        self.unsent.append((doing, sizes))
        self._tag = hash((self._tag, digest(doing), sizes))
        return self._tag


class Monitor:
    def __init__(self, wire: Wire, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.own_address: str = wire.socket.getsockname()[0]
        self.failure: Failure | None = None
        self._wire = wire
        self._ledgers: dict[tuple[int, ...], Ledger] = {}
        self._announced = 0
        self._flushing = threading.Lock()
        self._waits: dict[int, tuple[float, str, Sequence[int]]] = {}
        self._now = awake()  # as of the last tick, which is cheaper to read than the clock
        self._is_overdue = False
        self._aborts: list[Callable[[], None]] = []
        self._chores: list[Callable[[], None]] = []
        self._values: dict[str, str] = {}
        self._news = threading.Condition()
        self._connected = self._running = True
        self._thread = threading.Thread(target=self._listen, name="hyper_parallel monitor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def ledger(self, ranks: tuple[int, ...]) -> Ledger:
        return self._ledgers.get(ranks) or self._ledgers.setdefault(ranks, Ledger(self, ranks))

    def on_failure(self, abort: Callable[[], None]) -> None:
        """Have `abort` called, on the monitor's thread, when the ranks have failed."""
        self._aborts.append(abort)

    def on_tick(self, chore: Callable[[], None]) -> None:
        """Have `chore` called, on the monitor's thread, a few times a second."""
        self._chores.append(chore)

    def watch(self, wait: Callable[[], R], doing: str, peers: Sequence[int]) -> R:
        """Run a wait that blocks on `peers`. If it fails or takes too long, raise an error that names the cause."""
        if self.failure:
            self.raise_failure()
        thread = threading.get_ident()
        self._waits[thread] = self._now, doing, peers
        try:
            return wait()
        except (RuntimeError, OSError) as error:
            self.explain(error, doing, peers)
        finally:
            self._waits.pop(thread, None)

    def explain(self, error: BaseException, doing: str, peers: Sequence[int]) -> NoReturn:
        """Turn a transport's own error into the job's failure."""
        self._wait_for(lambda: False, _FAILURE_SECONDS)
        others = name_ranks([peer for peer in peers if peer != self.rank])
        self.fail(Failure("lost", f"rank {self.rank} lost contact with {others} while {doing}: {error}"))

    def fail(self, failure: Failure) -> NoReturn:
        """Propose a failure, and raise it or the earlier one."""
        self.propose(failure)
        self.raise_failure()

    def raise_failure(self) -> NoReturn:
        assert self.failure
        raise _ERRORS[self.failure.kind](self.failure.text) from None

    def publish(self, key: str, value: str) -> None:
        """Leave a value with the coordinator, for any rank to `fetch`."""
        self._send("publish", key, value)

    def fetch(self, key: str, doing: str) -> str:
        """The value that some rank publishes under `key`, waiting for it if need be."""
        self._send("fetch", key)
        return self.receive(key, doing, everyone(self.size))

    def send(self, ranks: Sequence[int], key: str, value: str) -> None:
        """Hand a value to ranks that will `receive` it. The coordinator keeps nothing."""
        self._send("send", pack(tuple(ranks)), key, value)

    def receive(self, key: str, doing: str, sources: Sequence[int]) -> str:
        thread = threading.get_ident()
        outer, self._waits[thread] = self._waits.get(thread), (self._now, doing, sources)
        try:
            self.has_come(key, 2 * self.timeout + 60)  # the thread ends it well before
        finally:
            self._waits.update({thread: outer}) if outer else self._waits.pop(thread)
        if key in self._values:
            return self._values.pop(key)
        self.fail(Failure("lost", f"rank 0 had gone when rank {self.rank} was {doing}."))

    def has_come(self, key: str, seconds: float) -> bool:
        self._wait_for(lambda: key in self._values, seconds)
        return key in self._values

    def barrier(self, doing: str, ranks: tuple[int, ...] | None = None) -> int:
        """Wait for these ranks, or all, with no transport. Returns a number that they alone share."""
        ranks = ranks or everyone(self.size)
        tag = self.ledger(ranks).note(doing)
        self._flush()
        self._send("arrive", f"barrier/{tag}", len(ranks))
        self.receive(f"barrier/{tag}", doing, ranks)
        return tag

    def finish(self) -> None:
        """Say that this rank is done, and raise if its last steps turn out to differ from the others'."""
        if self.failure:
            return
        self._flush()
        self._send("finished")
        self.has_come("finished", _FAREWELL_SECONDS)
        if self.failure and self.failure.kind == "divergence":
            self.raise_failure()

    def close(self) -> None:
        with self._news:
            self._running = False
            self._news.notify_all()
        with contextlib.suppress(OSError):
            self._wire.socket.shutdown(socket.SHUT_RD)  # wakes the thread
        self._thread.join()
        self._wire.socket.close()

    def _wait_for(self, done: Callable[[], bool], seconds: float) -> None:
        """It also ends when the job does."""
        with self._news:
            for tick in ticks(seconds):
                if self._news.wait_for(lambda: done() or self.failure or not (self._connected and self._running), tick):
                    return

    def _listen(self) -> None:
        interval = self.size / 1000  # the coordinator gets at most about 1,000 reports a second
        flushed = awake()
        while self._running and not self.failure:
            if not self._connected:
                with self._news:
                    self._news.wait_for(lambda: self.failure or not self._running, TICK)
            elif self._wire.wait(TICK) and self._running:
                self._read()
            self._now = awake()
            if interval <= TICK or self._now - flushed > interval:
                flushed = self._now
                self._flush()
            self._check_waits()
            for chore in self._chores:
                chore()
        if self.failure:
            for abort in self._aborts:
                abort()

    def _read(self) -> None:
        try:
            messages = self._wire.receive()
        except (OSError, ValueError):
            messages, self._connected = [], False
        with self._news:
            for kind, *fields in messages:
                if kind == "value":
                    self._values[fields[0]] = fields[1]
                elif kind == "verdict":
                    self.failure = self.failure or Failure(*fields)
            if not (self._connected or self.failure or "goodbye" in self._values):
                self.failure = Failure("lost", self._wire.why_lost(0))
            self._news.notify_all()
        if ["roll call"] in messages:
            self._answer_roll_call()

    def _answer_roll_call(self) -> None:
        before = awake() - long_wait(self.timeout)
        waits = [(doing, peers) for started, doing, peers in list(self._waits.values()) if started < before]
        place = f"is waiting too, while {waits[0][0]}" if waits else _place_of_main_thread()
        self._flush()
        self._send("here", place, [pack(tuple(peers)) for _, peers in waits])

    def _flush(self) -> None:
        with self._flushing:
            for number, ledger in enumerate(list(self._ledgers.values())):
                if number == self._announced:
                    self._send("group", number, pack(ledger.ranks))
                    self._announced += 1
                if steps := [ledger.unsent.popleft() for _ in range(len(ledger.unsent))]:
                    self._send("steps", number, steps)

    def _check_waits(self) -> None:
        # The coordinator times the collectives. This covers messages, and a rank 0 that is stuck itself.
        for started, doing, peers in list(self._waits.values()):
            late = self._now - started - self.timeout - _FAILURE_SECONDS
            if late > 0 and not self._connected:
                self.propose(timed_out(self.rank, doing, [p for p in peers if p != self.rank], self.timeout))
            elif late > 0 and not self._is_overdue:
                self._is_overdue = True
                self._send("overdue", doing, pack(tuple(peers)))
            elif late > 2 * roll_call_seconds(self.size) + _FAILURE_SECONDS:
                self.propose(timed_out(self.rank, doing, [0], self.timeout, [f"rank 0 {SILENT}"]))

    def propose(self, failure: Failure) -> None:
        """End the job on all ranks, with this failure unless there is an earlier one."""
        if not self.failure:
            self._send("verdict", *failure)
            with self._news:
                self.failure = failure
                self._news.notify_all()

    def _send(self, kind: str, *fields: object) -> None:
        if self._connected:
            with contextlib.suppress(OSError):  # reading notices a closed connection
                self._wire.send(kind, *fields)
        if kind in ("send", "publish"):  # only these are large, and the thread would take a tick to notice the rest
            for tick in ticks(self.timeout if self._wire.unsent else 0):
                if not self._wire.unsent or self.failure or self._wire.wait(tick, to_read=False):
                    break


def _place_of_main_thread() -> str:
    """Its innermost line outside the standard library."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return f"is in {frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})" if frame else "is exiting"
