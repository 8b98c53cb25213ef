"""Turns SIGTERM into a request, so that a run can end between two steps."""

from __future__ import annotations

import signal
import threading


class Termination:
    """A context in which SIGTERM only sets `requested`."""

    def __init__(self) -> None:
        self.requested = False
        self._listens = threading.current_thread() is threading.main_thread()  # no other may set a handler

    def __enter__(self) -> Termination:
        if self._listens:
            self._previous = signal.signal(signal.SIGTERM, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._listens:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if self._previous is None else self._previous)

    def _on_signal(self, *_: object) -> None:
        self.requested = True
