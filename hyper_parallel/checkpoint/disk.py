"""Writes that survive a crash."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hyper_parallel.errors import CheckpointError


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[int]:
    """The descriptor of a file that did not exist, and is on the disk when the block ends."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            yield descriptor
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        advice = {
            errno.ENOSPC: " Free some space, or save elsewhere.",
            errno.EDQUOT: " Free some space, or save elsewhere.",
            errno.ENOENT: " All ranks must see the same folder: use a shared file system.",
        }.get(error.errno or 0, "")
        raise CheckpointError(f"Could not write {path}: {error.strerror or error}.{advice}") from error


def write_at(descriptor: int, data: Any, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written


def start_flushing(descriptor: int, offset: int, length: int) -> None:
    """Have the disk work while we go on. Linux starts to write dirty pages back on this advice, and keeps them."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Name a folder.")
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)
