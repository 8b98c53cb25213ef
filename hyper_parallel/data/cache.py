"""Keeps arrays in a file, so that a corpus is tokenized once and all ranks of a host map the same pages.

A file holds its arrays, then a JSON table of them, then that table's length and a checksum of all before.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import json
import mmap
import os
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from hyper_parallel.checkpoint.tensor_file import crc32
from hyper_parallel.errors import UsageError
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.wire import Json

Append = Callable[[str, Array], None]  # adds rows to the array of that name
Maker = Callable[[Append], Json]  # fills the arrays, and returns facts about them

_VERSION = 2  # raise it when the same identity would give other arrays
_TRAILER = struct.Struct("<QI")
_BLOCK = 1 << 20
# The ranks that start together read a large file through once, and not once each.
_LARGE, _SECONDS_TRUSTED = 256 << 20, 600


class Entry(NamedTuple):
    arrays: dict[str, Array]  # without those that got no rows
    facts: Json


class Cache(NamedTuple):
    folder: Path | None  # None keeps entries in memory

    def entry(self, identity: object, make: Maker) -> Entry:
        """`identity` is JSON that changes whenever the entry would."""
        if self.folder is None:
            _write(make, buffer := io.BytesIO(), io.BytesIO)
            return _entry(buffer.getvalue())
        # Only its owner can read a file, since tokens give their text away. So each user has their own.
        name = hashlib.sha256(json.dumps([_VERSION, os.getuid(), identity]).encode()).hexdigest()[:32]
        path = self.folder / f"{name}.tokens"
        try:
            with _turn(path) as lock:
                if not _is_whole(path, lock):
                    _store(make, path)
                with path.open("rb") as file:
                    return _entry(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        except OSError as error:
            raise UsageError(
                f"Tokens cannot be kept in '{self.folder}': {error.strerror}. Choose another data.cache_dir."
            ) from None


def blocks_of(array: Array, rows: int) -> Iterator[Array]:
    """For one pass over an entry's array. Pages that were read are let go, so the process does not grow."""
    owner: object = array
    while isinstance(owner, (np.ndarray, memoryview)):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    for start in range(0, len(array), rows):
        yield array[start : start + rows]
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)


@contextlib.contextmanager
def _turn(path: Path) -> Iterator[IO[str]]:
    """One process checks or writes the file while the others wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600), "r+", errors="replace") as lock:
        with contextlib.suppress(OSError):  # where there are no locks, each does the work
            fcntl.flock(lock, fcntl.LOCK_EX)
            for left_by_a_kill in path.parent.glob(f"{path.stem}.*.partial"):
                left_by_a_kill.unlink()
        yield lock


def _store(make: Maker, path: Path) -> None:
    descriptor, name = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
    try:
        with open(descriptor, "w+b") as file:
            _write(make, file, lambda: tempfile.TemporaryFile(dir=path.parent))  # noqa: SIM115
            file.flush()
            os.fsync(file.fileno())
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def _write(make: Maker, file: IO[bytes], new_spool: Callable[[], IO[bytes]]) -> None:
    """The first array goes straight into the file. The others wait in spools until it is complete."""
    sinks: dict[str, IO[bytes]] = {}
    table: Json = {}
    with contextlib.ExitStack() as spools:

        def append(name: str, rows: Array) -> None:
            if len(rows) and name not in sinks:
                sinks[name] = spools.enter_context(new_spool()) if sinks else file
                table[name] = {"dtype": rows.dtype.str, "shape": [0, *rows.shape[1:]], "offset": 0}
            if len(rows):
                sinks[name].write(np.ascontiguousarray(rows, table[name]["dtype"]).data)
                table[name]["shape"][0] += len(rows)

        facts = make(append)
        for name, spool in list(sinks.items())[1:]:
            file.write(bytes(-file.tell() % 8))
            table[name]["offset"] = file.tell()
            spool.seek(0)
            shutil.copyfileobj(spool, file)
    size = file.write(json.dumps({"arrays": table, "facts": facts}).encode())
    file.write(_TRAILER.pack(size, _checksum(file, file.tell())))


def _checksum(file: IO[bytes], size: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, size, _BLOCK):
        checksum = crc32(file.read(min(_BLOCK, size - start)), checksum)
    return checksum


def _is_whole(path: Path, lock: IO[str]) -> bool:
    """The lock file remembers which state of a large file passed, and when."""
    with contextlib.suppress(FileNotFoundError, struct.error, ValueError), path.open("rb") as file:
        stat = os.fstat(file.fileno())
        state, size = f"{stat.st_ino} {stat.st_size} {stat.st_ctime_ns}", stat.st_size - _TRAILER.size
        age = time.time() - os.fstat(lock.fileno()).st_mtime
        if size >= _LARGE and lock.read() == state and 0 <= age < _SECONDS_TRUSTED:
            return True
        checksum = _checksum(file, size)
        length, stored = _TRAILER.unpack(file.read())
        if checksum != stored or length > size:
            return False
        file.seek(size - length)
        json.loads(file.read(length))  # the checksum does not cover the length
        if size >= _LARGE:
            lock.seek(0)
            lock.truncate(lock.write(state))
        return True
    return False


def _entry(content: bytes | mmap.mmap) -> Entry:
    end = len(content) - _TRAILER.size
    stored = json.loads(content[end - _TRAILER.unpack(content[end:])[0] : end])
    arrays: dict[str, Array] = {
        name: np.ndarray(each["shape"], each["dtype"], content, each["offset"])
        for name, each in stored["arrays"].items()
    }
    return Entry(arrays, stored["facts"])
