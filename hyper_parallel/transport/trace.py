"""Writes what a rank does in Chrome's trace format, which Perfetto opens, and joins the ranks' files."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from hyper_parallel.errors import UsageError
from hyper_parallel.transport.wire import Json

VARIABLE = "HYPER_PARALLEL_TRACE"
MOST_EVENTS = 1_000_000  # for each rank: about 150 MB
_MOST_UNWRITTEN = 4096
_LONGEST_LINE = 1 << 16


class Tracer:
    """One event to a line, in an array that is never closed. The format allows that, so a killed rank's file opens."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        self._rank, self._path = rank, _rank_file(folder, rank)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._path.write_text("[\n")
        except OSError as error:
            raise UsageError(f"Cannot write {self._path}: {error.strerror}. Set {VARIABLE} to a folder.") from None
        self._unwritten: deque[tuple[str, str, int, int, Json]] = deque()
        self._room, self._writing = MOST_EVENTS, threading.Lock()
        self._epoch = time.time_ns() - time.monotonic_ns()  # hosts share only the wall clock, but it can jump
        self.numbers = itertools.count()
        self.add("M", "process_name", args={"name": f"rank {rank}", "ranks": size})
        self.add("M", "process_sort_index", args={"sort_index": rank})
        self.flush()

    def add(self, phase: str, name: str, **fields: object) -> None:
        if self._room > 0:
            self._room -= 1
            self._unwritten.append((phase, name, time.monotonic_ns(), threading.get_native_id(), fields))
            if len(self._unwritten) > _MOST_UNWRITTEN:
                self.flush()

    def flush(self) -> None:
        with self._writing:
            events = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            if not events:
                return
            try:
                with self._path.open("a") as file:
                    file.writelines([self._line(*event) for event in events])
            except OSError as error:  # not worth ending the job for
                self._room = 0
                warnings.warn(f"The trace in {self._path} ends here: {error.strerror}.", RuntimeWarning, stacklevel=1)

    def _line(self, phase: str, name: str, when: int, thread: int, fields: Json) -> str:
        # Viewers take pid 0 for the idle process.
        place = {"ts": (self._epoch + when) // 1000, "pid": self._rank + 1, "tid": thread}
        return json.dumps({"ph": phase, "name": name, **place, **fields}, separators=(",", ":")) + ",\n"


def join_traces(folder: Path, output: Path) -> list[int]:
    """Write the ranks' traces as one. Returns the ranks that have left none."""
    first = next(_events(_rank_file(folder, 0)), {}).get("args")
    size = first.get("ranks") if isinstance(first, dict) else None
    if not isinstance(size, int) or not 0 < size <= 1 << 20:
        raise UsageError(f"{folder} holds no trace of rank 0. Run the job with {VARIABLE}={folder} first.")
    files = [_rank_file(folder, rank) for rank in range(size)]  # any others are from an earlier, larger job
    if output.resolve() in map(Path.resolve, files):
        raise UsageError(f"{output} is one of the ranks' traces. Choose another name.")
    unfinished = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        with unfinished.open("w") as file:
            file.write("[")
            for number, event in enumerate(itertools.chain.from_iterable(map(_events, files))):
                file.write(("," if number else "") + "\n" + json.dumps(event, separators=(",", ":")))
            file.write("\n]\n")
        unfinished.replace(output)
    finally:
        unfinished.unlink(missing_ok=True)
    return [rank for rank, path in enumerate(files) if not path.is_file()]


def _rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.json"


def _events(path: Path) -> Iterator[Json]:
    if path.is_file():
        with path.open("rb") as file:
            while line := file.readline(_LONGEST_LINE):
                event = None
                with contextlib.suppress(ValueError, RecursionError):  # the bracket, or a line that a kill cut short
                    event = json.loads(line.rstrip(b", \r\n"))
                if isinstance(event, dict):
                    yield event
