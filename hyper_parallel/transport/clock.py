"""The time by which waits run out. It stands still while this process is suspended."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator

TICK = 0.2  # whoever times a wait looks at the clock at least this often
_LONGEST_GAP = 0.5  # so a longer gap between two looks was spent stopped, by Ctrl-Z or a scheduler


class _Clock:
    def __init__(self) -> None:
        self.lock, self.looked_at, self.seconds = threading.Lock(), time.monotonic(), 0.0


_clock = _Clock()
os.register_at_fork(after_in_child=lambda: setattr(_clock, "lock", threading.Lock()))


def awake() -> float:
    with _clock.lock:
        now = time.monotonic()
        _clock.seconds += min(now - _clock.looked_at, _LONGEST_GAP)
        _clock.looked_at = now
        return _clock.seconds


def ticks(seconds: float) -> Iterator[float]:
    """How long to block next, until `seconds` have passed."""
    deadline = awake() + seconds
    while (left := deadline - awake()) > 0:
        yield min(left, TICK)
