"""The signals by which a scheduler or a closing terminal asks a job to save and end."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from typing import Any

# SIGUSR1 is Slurm's usual warning before a time limit.
SAVING_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class Termination:
    """A context in which they only set `received`, so that work can end at a point of its own choice.

    SIGUSR1 and SIGHUP are left alone if the program handles them itself, or ignores them, as under nohup.
    """

    def __init__(self) -> None:
        self.received: int | None = None  # the first
        self.notice = ""  # for stderr when it comes, with {} for its name
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Termination:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in SAVING_SIGNALS:
                if number == signal.SIGTERM or signal.getsignal(number) is signal.SIG_DFL:
                    self._previous[number] = signal.signal(number, self)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __call__(self, number: int, _: object = None) -> None:
        is_first, self.received = not self.received, self.received or number
        if is_first and self.notice:
            with contextlib.suppress(OSError):  # not print, which the signal may have interrupted
                os.write(2, f"{self.notice.format(signal.Signals(number).name)}\n".encode())
