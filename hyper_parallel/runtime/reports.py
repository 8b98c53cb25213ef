"""How a rank tells our launcher of its end.

A traceback goes to the launcher and not to the terminal. One failure makes every other rank fail too, and only the
launcher can tell which came first.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import stat
import sys
import traceback
from multiprocessing.connection import Connection
from types import TracebackType
from typing import NamedTuple

from hyper_parallel.errors import CommunicationError, RankTimeoutError

VARIABLE = "HYPER_PARALLEL_LAUNCHER"  # the launcher's pid, and the descriptor of this rank's pipe to it
TIMEOUT = "RankTimeoutError: "  # how the text of such a failure begins
_LOST_PEER = re.compile("Connection (closed|reset) by peer")  # torch.distributed's words


class Failure(NamedTuple):
    text: str  # a traceback, or "" if the rank left none
    status: int
    follows_another: bool = False


_pipe: Connection | None = None
_owner = 0


def connect_to_launcher() -> None:
    """If our launcher started this very process, send it any uncaught exception."""
    launcher, _, descriptor = os.environ.get(VARIABLE, "").partition(":")
    if _pipe is not None or launcher != str(os.getppid()):
        return
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISFIFO(os.fstat(int(descriptor)).st_mode):
            use_pipe(Connection(int(descriptor), readable=False))


def use_pipe(pipe: Connection) -> None:
    global _pipe, _owner
    _pipe, _owner, show = pipe, os.getpid(), sys.excepthook

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not report_failure(error):
            show(kind, error, trace)

    sys.excepthook = on_uncaught
    # Whole lines keep the ranks' output apart, and nothing waits in a buffer when a rank is stopped.
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(line_buffering=True, write_through=False)


@functools.cache
def shorten_timeouts() -> None:
    """Under any launcher, show an uncaught timeout without its traceback, which is that of a rank not at fault."""
    show = sys.excepthook

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, RankTimeoutError):
            show(kind, error, trace)
        elif not report_failure(error):
            sys.stderr.write(_describe(error))

    sys.excepthook = on_uncaught


def _describe(error: BaseException) -> str:
    return f"{TIMEOUT}{error}\n" if isinstance(error, RankTimeoutError) else "".join(traceback.format_exception(error))


def report_failure(error: BaseException, text: str | None = None, status: int = 1) -> bool:
    """Have the launcher show `text`, by default the traceback. False if there is no launcher to do it."""
    if _pipe is None or os.getpid() != _owner:
        return False
    follows = type(error) is CommunicationError or (isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)))
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    try:
        _pipe.send(Failure(text or _describe(error), status, bool(follows)))
    except OSError:
        return False
    return True
