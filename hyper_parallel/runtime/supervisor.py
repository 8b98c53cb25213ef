"""Watches the ranks of one host until all have ended, and ends them together."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from hyper_parallel.errors import UsageError
from hyper_parallel.runtime.reports import Failure
from hyper_parallel.runtime.termination import SAVING_SIGNALS, Termination

DEFAULT_GRACE = 60.0  # from SIGTERM or SIGHUP to SIGKILL: time to save a checkpoint
_STOP_SECONDS = 2.0  # the same after a failure or Ctrl-C
_CAUSE_SECONDS = 3.0  # how long a rank that only lost a peer waits to be shown, in case the peer says why
_TICK = 0.05
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class Rank:
    number: int
    pid: int  # also that of its process group, which holds whatever it starts
    poll: Callable[[], int | None]
    pipe: Connection
    status: int | None = None
    failure: Failure | None = None
    result: bytes | None = None

    def describe_end(self) -> str:
        if self.failure and self.failure.text:
            return f"rank {self.number} failed"
        if self.status is not None and self.status < 0:
            hint = " (out of memory?)" if self.status == -signal.SIGKILL else ""
            names = {member.value: member.name for member in signal.Signals}
            return f"rank {self.number} was killed by {names.get(-self.status, f'signal {-self.status}')}{hint}"
        return f"rank {self.number} exited with status {self.status}"


class Supervisor:
    """A context in which to `add` ranks and then `wait`. None of them survives it, nor this process."""

    def __init__(self) -> None:
        self.ranks: list[Rank] = []
        self.stopped_by: int | None = None  # the signal that ended the job
        self._around: Termination | None = None  # that of a caller who might start the job again
        self._grace = _grace_seconds()
        self._failed: list[Rank] = []
        self._deadline = float("inf")
        self._handlers: dict[int, Any] = {}
        self._passed_on: set[int] = set()

    def __enter__(self) -> Supervisor:
        script = str(Path(__file__).with_name("watchdog.py"))
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", script], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        if threading.current_thread() is threading.main_thread():
            around = signal.getsignal(signal.SIGTERM)
            self._around = around if isinstance(around, Termination) else None
            for number in (*_ENDING_SIGNALS, *_PASSED_ON, signal.SIGTSTP):
                if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                    self._handlers[number] = signal.signal(number, self._on_signal)
            if self._around and self._around.received:
                self.stopped_by = self._around.received
        return self

    def __exit__(self, *_: object) -> None:
        self._signal_all(signal.SIGKILL)
        self._watch_until(time.monotonic() + 10, self._all_ended)
        for rank in self.ranks:
            rank.pipe.close()
        self._watchdog.communicate()
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def add(self, pid: int, poll: Callable[[], int | None], pipe: Connection) -> None:
        self._tell_watchdog(pid)
        self.ranks.append(Rank(len(self.ranks), pid, poll, pipe))
        if self.stopped_by:
            _send(pid, signal.SIGKILL)

    def wait(self) -> Rank | None:
        """Wait for the job's end, and return the rank whose failure caused it, if any."""
        self._watch_until(float("inf"), lambda: bool(self._failed) or self._all_ended())
        if not self._failed:
            return None
        self._watch_until(time.monotonic() + _CAUSE_SECONDS, lambda: bool(self._causes()) or self._all_ended())
        culprit = (self._causes() or self._failed)[0]
        for rank in self.ranks:
            if rank.status is None and not rank.failure:  # the others are already on their way out
                _send(rank.pid, signal.SIGTERM)
        self._watch_until(time.monotonic() + _STOP_SECONDS, self._all_ended)
        return culprit

    def _causes(self) -> list[Rank]:
        return [rank for rank in self._failed if rank.failure and not rank.failure.follows_another]

    def _all_ended(self) -> bool:
        return all(rank.status is not None for rank in self.ranks)

    def _watch_until(self, deadline: float, done: Callable[[], bool]) -> None:
        while not done() and time.monotonic() < deadline:
            running = [rank for rank in self.ranks if rank.status is None]
            pipes = [rank.pipe for rank in running if not rank.pipe.closed]
            ready = wait(pipes, _TICK if len(pipes) == len(running) else _TICK / 5)
            for rank in running:
                status = rank.poll()
                if status is not None or rank.pipe in ready:
                    self._read(rank)
                if status is not None:
                    self._bury(rank, status)
            if time.monotonic() > self._deadline and not self._all_ended():
                self._end_grace()

    def _end_grace(self) -> None:
        self._signal_all(signal.SIGKILL)
        if self._deadline and self.stopped_by in SAVING_SIGNALS:  # not after Ctrl-C
            with contextlib.suppress(OSError):
                print(
                    f"hyper-parallel: the ranks were killed {self._grace:g} s after "
                    f"{signal.Signals(self.stopped_by).name}. Nothing was saved after the last checkpoint that had "
                    "finished by then. Raise HYPER_PARALLEL_GRACE to leave them more time.",
                    file=sys.stderr,
                )
        self._deadline = float("inf")

    def _read(self, rank: Rank) -> None:
        try:
            while rank.pipe.poll():
                message = rank.pipe.recv()
                if isinstance(message, Failure):
                    self._note_failure(rank, message)
                else:
                    rank.result = message
        except (EOFError, OSError):
            rank.pipe.close()

    def _bury(self, rank: Rank, status: int) -> None:
        rank.status = status
        with contextlib.suppress(OSError):
            os.killpg(rank.pid, signal.SIGKILL)
        self._tell_watchdog(-rank.pid)
        if status - 128 in self._passed_on and not self.stopped_by:  # the rank took it for a request to end
            self._stop(status - 128)
        # Once the job is being stopped, a rank that ends badly must not cut short the others' time to save.
        if status and not self.stopped_by:
            self._note_failure(rank, Failure("", status if status > 0 else 128 - status))

    def _note_failure(self, rank: Rank, failure: Failure) -> None:
        if not rank.failure:
            rank.failure = failure
            self._failed.append(rank)

    def _on_signal(self, number: int, _: object) -> None:
        if self._around and number in (*_ENDING_SIGNALS, *SAVING_SIGNALS):
            self._around(number)
        if number in _PASSED_ON:
            self._passed_on.add(number)
            self._signal_all(number, group=False)
        elif number == signal.SIGTSTP:
            self._signal_all(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._signal_all(signal.SIGCONT)
        elif self.stopped_by is None:
            self._stop(number)
            self._signal_all(number, group=False)  # a rank that is saving still needs its data loaders
        elif number == signal.SIGINT:
            self._deadline = 0

    def _stop(self, number: int) -> None:
        self.stopped_by = number
        self._deadline = time.monotonic() + (self._grace if number in SAVING_SIGNALS else _STOP_SECONDS)

    def _signal_all(self, number: int, *, group: bool = True) -> None:
        for rank in self.ranks:
            if rank.status is None:
                _send(rank.pid, number, group=group)

    def _tell_watchdog(self, pid: int) -> None:
        assert self._watchdog.stdin
        with contextlib.suppress(OSError):
            self._watchdog.stdin.write(b"%d\n" % pid)


def _send(pid: int, number: int, *, group: bool = True) -> None:
    for kill in (os.killpg, os.kill) if group else (os.kill,):
        with contextlib.suppress(OSError):
            return kill(pid, number)


def _grace_seconds() -> float:
    text = os.environ.get("HYPER_PARALLEL_GRACE") or DEFAULT_GRACE
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise UsageError(f"HYPER_PARALLEL_GRACE must be a number of seconds, not {text!r}.")
