"""Starts a job on this host again after a failure."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable

from hyper_parallel.runtime.termination import SAVING_SIGNALS, Termination

# Done; a usage error, which would come again; and an end that someone has asked for.
_FINAL = {0, 2, *(128 + number for number in (*SAVING_SIGNALS, signal.SIGINT, signal.SIGQUIT))}


def with_restarts(job: Callable[[], int], most: int) -> int:
    """`job` runs the ranks under a `Supervisor`, and returns an exit status. So does this: that of the last try."""
    with Termination() as termination:
        status, restarts = job(), 0
        while status not in _FINAL and not termination.received:
            if restarts == most:
                if most:
                    print(f"hyper-parallel: giving up, since --max-restarts is {most}.", file=sys.stderr)
                break
            restarts += 1
            print(f"hyper-parallel: restart {restarts} of {most}.", file=sys.stderr, flush=True)
            status = job()
    return status
