"""Lets a run outlive whoever reads its output: a `head`, a `tee` on a full disk, or a terminal that was closed."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO, cast


class _Lossy:
    """A text stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def isatty(self) -> bool:
        return not getattr(self._stream, "closed", False) and self._stream.isatty()

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.flush()


@contextlib.contextmanager
def lossy_output() -> Iterator[None]:
    """Inside, no write to `sys.stdout` or `sys.stderr` fails."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in (sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr):
            present = stream or stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
            stack.callback(_flush_or_discard, present)
            stack.enter_context(redirect(cast(TextIO, _Lossy(present))))
        yield


def fill_closed_descriptors() -> None:
    """After `>&-`, the next file or socket would take the place of stdout, and get what libraries print."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _flush_or_discard(stream: TextIO) -> None:
    """Python flushes once more at exit, and a failure there would change the exit status."""
    with contextlib.suppress(OSError, ValueError):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
