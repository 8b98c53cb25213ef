"""Keeps ranks in touch while some of them wait for a disk, so that a slow save is not taken for a lost rank."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.errors import CommunicationError
from hyper_parallel.transport.wire import name_ranks

EXTRA_SECONDS = 3600.0  # beyond the job's timeout. A disk that takes longer is taken to hang


class Heartbeat:
    """The work stays on the caller's thread, which has the device. All ranks make one, and must `close` it."""

    def __init__(self, everyone: ObjectCollectives) -> None:
        self._everyone = everyone
        self._waits = queue.SimpleQueue[tuple[threading.Event, Future[None]] | None]()
        if everyone.size > 1:  # now, since a save may outlast the script, and then no thread can start
            threading.Thread(target=self._serve, name="hyper_parallel heartbeat", daemon=True).start()

    def consult(self, report: Callable[[], Any], decide: Callable[[list[Any]], list[Any]]) -> Any:
        """As that of `ObjectCollectives`, but `report` may take longer than the timeout."""
        if self._everyone.size == 1:
            return self._everyone.consult(report, decide)
        is_done, all_done, outcome = threading.Event(), Future[None](), Future[Any]()
        self._waits.put((is_done, all_done))
        try:
            outcome.set_result(report())
        except Exception as error:
            outcome.set_exception(error)
        finally:
            is_done.set()
        all_done.result()
        return self._everyone.consult(outcome.result, decide)

    def on_first(self, work: Callable[[], None]) -> None:
        self.consult(work if self._everyone.rank == 0 else lambda: None, lambda reports: reports)

    def close(self) -> None:
        self._waits.put(None)

    def _serve(self) -> None:
        for is_done, all_done in iter(self._waits.get, None):
            try:
                self._wait_for_all(is_done)
                all_done.set_result(None)
            except Exception as error:
                all_done.set_exception(error)

    def _wait_for_all(self, is_done: threading.Event) -> None:
        everyone, timeout = self._everyone, self._everyone.world.monitor.timeout
        beat, waited = min(timeout / 4, 30), 0.0

        def judge(reports: list[bool]) -> list[bool]:
            if waited > timeout + EXTRA_SECONDS and not all(reports):
                slow = name_ranks([rank for rank, done in enumerate(reports) if not done])
                text = f"{slow} had been {everyone.doing} for {waited:.0f} s. Check the file system."
                everyone.world.fail(f"{text} If it is only slow, raise HYPER_PARALLEL_TIMEOUT.")
                raise CommunicationError(text)
            return [all(reports)] * len(reports)

        while not everyone.consult(lambda: is_done.wait(beat), judge):
            waited += beat  # not by the clock, which also runs while the job is suspended
