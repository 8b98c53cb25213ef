"""Work that may take hours on one host and seconds on another, such as tokenizing or a download."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.errors import UsageError
from hyper_parallel.runtime import get_world_size
from hyper_parallel.transport.wire import name_ranks

R = TypeVar("R")
_POLL_SECONDS = 0.25


def patiently(work: Callable[[], R]) -> R:
    """All ranks call it. They keep in touch until the last has finished, so that none runs into its timeout."""
    if get_world_size() == 1:
        return work()
    ranks, outcome = ObjectCollectives("preparing the data and the weights"), Future[R]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    def report() -> bool | str:
        """Whether this rank is done, or why it never will be."""
        error = outcome.exception() if (is_done := bool(wait([outcome], _POLL_SECONDS).done)) else None
        return str(error) if error else is_done

    def verdict(reports: list[bool | str]) -> list[bool | str]:
        failed = [rank for rank, each in enumerate(reports) if isinstance(each, str)]
        return [f"{reports[failed[0]]} (on {name_ranks(failed)})" if failed else all(reports)] * len(reports)

    threading.Thread(target=run, daemon=True).start()
    while (state := ranks.consult(report, verdict)) is False:
        pass
    if isinstance(state, str) and not (outcome.done() and outcome.exception()):
        raise UsageError(state)
    return outcome.result()
