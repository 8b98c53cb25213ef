"""metrics.jsonl and run.json. A long run's rows are read one at a time."""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from hyper_parallel.errors import UsageError
from hyper_parallel.transport.wire import Json

METRICS, SUMMARY = "metrics.jsonl", "run.json"
_ROW_KEYS, _SUMMARY_KEYS = {"step", "loss", "grad_norm", "lr", "tokens_per_s"}, {"config", "local_parameters"}
TIMINGS = ("tokens_per_s", "flops_per_s", "mfu")  # the keys that differ between two runs of one config
EVAL_PENDING = "eval_pending"
_ROW_START, _SUMMARY_START = b'{"step": ', b'{  "config": {'  # without line ends
Row: TypeAlias = Json


class RunFiles:
    def __init__(self, folder: Path) -> None:
        self._metrics, self.summary = folder / METRICS, folder / SUMMARY

    def rewind(self, steps_done: int) -> None:
        """Drop what an earlier run recorded after this step, so that each appears once. Lines not ours are kept."""
        lines = _lines(self._metrics)
        kept = (line for line in lines if (row["step"] <= steps_done if (row := _row(line)) else not _is_torn(line)))
        _replace(self._metrics, kept)
        self.summary.unlink(missing_ok=True)

    def unevaluated(self, step: int) -> Row | None:
        """The step's row, if a signal has cut its evaluation short."""
        mark = EVAL_PENDING.encode()
        marked = filter(None, (_row(line) for line in _lines(self._metrics) if mark in line))
        row = next((row for row in marked if row["step"] == step), None)
        return row and {key: math.nan if value is None else value for key, value in row.items()}

    def log(self, row: Row, *, durably: bool = False) -> None:
        with _writing(self._metrics), self._metrics.open("ab") as file:
            file.write(_line(row) + b"\n")
            if durably:
                file.flush()
                os.fsync(file.fileno())

    def amend(self, row: Row) -> None:
        """Put it in the place of its step's."""
        lines = _lines(self._metrics)
        _replace(self._metrics, (_line(row) if (_row(old) or {}).get("step") == row["step"] else old for old in lines))

    def finish(self, summary: Json) -> None:
        """That of a run which had already ended stays."""
        if not _object_with(b"".join(_lines(self.summary)), _SUMMARY_KEYS):
            _replace(self.summary, [json.dumps(summary, indent=2).encode()])


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[RunFiles]:
    """Make the folder, and keep other runs out of it."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another run is writing to '{folder}'. Wait for it, or choose another train.checkpoint.output_dir."
            ) from None
        except OSError:  # some network file systems have no locks
            pass
        yield RunFiles(folder)
    finally:
        os.close(descriptor)


def check_files_are_ours(folder: Path) -> None:
    """A run replaces both, so it must not start among another program's."""
    metrics, summary = folder / METRICS, b"".join(_lines(folder / SUMMARY))
    foreign = {
        METRICS: not (any(map(_row, _lines(metrics))) or all(map(_is_torn, _lines(metrics)))),
        SUMMARY: not (_object_with(summary, _SUMMARY_KEYS) or _is_torn(summary, _SUMMARY_START)),
    }
    for name in filter(foreign.get, foreign):
        raise UsageError(
            f"'{folder / name}' was not written by the trainer, which would replace it. Move it, or choose another "
            "train.checkpoint.output_dir."
        )


def has_ended_with_a_save(folder: Path) -> bool:
    """run.json is written after one, so even a part of it tells."""
    return (
        os.path.exists(path := folder / SUMMARY)
        and (_object_with(b"".join(_lines(path)), {"steps"}) or {}).get("steps") != 0
    )


def read_metrics(folder: Path) -> list[Json]:
    """A line that a killed run left unfinished is passed over."""
    return list(filter(None, map(_row, _lines(folder / METRICS))))


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from (line.rstrip(b"\r\n") for line in file)
    except FileNotFoundError:
        return
    except OSError as error:
        raise UsageError(f"'{path}' cannot be read: {error.strerror}.") from None


def _line(row: Row) -> bytes:
    """JSON has no NaN or infinity."""
    valid = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
    }
    return json.dumps(valid).encode()


def _row(line: bytes) -> Json | None:
    row = _object_with(line, _ROW_KEYS)
    return row if row and isinstance(row["step"], int) else None


def _is_torn(line: bytes, start: bytes = _ROW_START) -> bool:
    """Whether it is the start of a row. After a power cut, the rest may be zeros."""
    return start.startswith(line.rstrip(b"\0")[: len(start)]) and _object_with(line, set()) is None


def _object_with(text: bytes, keys: set[str]) -> Json | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and keys <= value.keys() else None


def _replace(path: Path, lines: Iterable[bytes]) -> None:
    unfinished = path.with_name(f".{path.name}.partial")
    with _writing(path):
        with unfinished.open("wb") as file:
            file.writelines(line + b"\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"'{path}' cannot be written: {error.strerror}.") from None
