"""Saves that go on while training does. No error of theirs is lost."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from pathlib import Path

from hyper_parallel.transport.world import World

_unreported: list[PendingSave] = []


class PendingSave:
    """A save in the background.

    Its error is raised by `wait`, else by the next save, load or `destroy_process_group`, else at exit, where it
    sets the exit status to 1.
    """

    def __init__(self, path: Path, work: Callable[[], None], world: World) -> None:
        self.path = path
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), name="hyper_parallel checkpoint", daemon=True)
        _unreported.append(self)
        world.before_close(wait_for_saves)
        world.on_close(_unreported.clear)  # a rank that has left the job cannot finish
        self._thread.start()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once. Ranks may see this change at different steps."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return when the checkpoint is on the disk, or raise what kept it from getting there."""
        self._thread.join()
        if self in _unreported:
            _unreported.remove(self)
        if self._error:
            raise self._error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error


def wait_for_saves() -> None:
    while _unreported:
        _unreported[0].wait()


@atexit.register
def _finish_at_exit() -> None:
    """Also when the script has failed: that is when its last checkpoint is needed. Leaving the job reports errors."""
    for save in _unreported:
        save._thread.join()


os.register_at_fork(after_in_child=_unreported.clear)
