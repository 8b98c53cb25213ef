"""Keeps a corpus's tokens in a file, so that it is tokenized once and all ranks of a host map the same pages."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from hyper_parallel.errors import UsageError
from hyper_parallel.transport.arrays import Array, DType
from hyper_parallel.transport.wire import Json

_VERSION = 1  # raise it when the same files would give other tokens
_FOOTER = 256  # bytes of JSON after the tokens


class Tokens(NamedTuple):
    values: Array
    largest: int
    fingerprint: str


def in_memory(runs: Iterable[Array], dtype: DType) -> Tokens:
    facts = _write(runs, buffer := io.BytesIO())
    return Tokens(np.frombuffer(buffer.getvalue(), dtype), facts["largest"], facts["fingerprint"])


def cached(folder: str | None, identity: object, make: Callable[[], Iterable[Array]], dtype: DType) -> Tokens:
    """`identity` is JSON that changes whenever the tokens would."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hyper_parallel")
    name = hashlib.sha256(json.dumps([_VERSION, identity]).encode()).hexdigest()[:32]
    path = Path(os.path.expanduser(folder or default), f"{name}.tokens")
    try:
        if (tokens := _read(path, dtype)) is None:
            with _turn_to_write(path) as unfinished:
                if (tokens := _read(path, dtype)) is None:
                    _store(make(), unfinished, path)
                    tokens = _read(path, dtype)
    except OSError as error:
        raise UsageError(
            f"Tokens cannot be kept in '{path.parent}': {error.strerror}. Choose another data.cache_dir."
        ) from None
    assert tokens is not None
    return tokens


@contextlib.contextmanager
def _turn_to_write(path: Path) -> Iterator[Path]:
    """One process tokenizes while the others wait. Yields the name to write under."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        with contextlib.suppress(OSError):  # where there are no locks, each does the work
            fcntl.flock(lock, fcntl.LOCK_EX)
            for left_by_a_kill in path.parent.glob(f"{path.stem}.*.partial"):
                left_by_a_kill.unlink()
        try:
            yield unfinished
        finally:
            unfinished.unlink(missing_ok=True)


def _store(runs: Iterable[Array], unfinished: Path, path: Path) -> None:
    with unfinished.open("wb") as file:
        file.write(json.dumps(_write(runs, file)).encode().ljust(_FOOTER))
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def _write(runs: Iterable[Array], file: IO[bytes]) -> Json:
    count, largest, digest = 0, 0, hashlib.sha256()
    for run in runs:
        file.write(run.data)
        digest.update(run.data)
        count, largest = count + len(run), max(largest, int(run.max(initial=0)), ~int(run.min(initial=0)))
    return {"count": count, "largest": largest, "fingerprint": digest.hexdigest()}


def _read(path: Path, dtype: DType) -> Tokens | None:
    """None if it is absent or cut short."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        content = np.asarray(np.memmap(path, np.uint8, "r"))
        facts, values = json.loads(content[-_FOOTER:].tobytes()), content[:-_FOOTER].view(dtype)
        if len(values) == facts["count"]:
            return Tokens(values, facts["largest"], facts["fingerprint"])
    return None
