"""Finds the files that a config's paths name."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from hyper_parallel.data.config import DataConfig
from hyper_parallel.data.formats import _PROSE, _ROWS, _suffix
from hyper_parallel.errors import UsageError


def find_files(paths: str | Sequence[str], key: str, settings: DataConfig) -> list[Path]:
    """In the order given, and by name within a folder or glob. A file that is named twice comes once."""
    found: dict[Path, Path] = {}
    for given in [paths] if isinstance(paths, str) else paths:
        for path in _expand(given, key):
            found.setdefault(path.resolve(), path)
    return list(found.values())


def passed_over(paths: str | Sequence[str], key: str, settings: DataConfig) -> list[Path]:
    """The files in the named folders that are not read."""
    taken = find_files(paths, key, settings)
    folders = map(os.path.expanduser, [paths] if isinstance(paths, str) else paths)
    return [file for name in folders for file in _glob(f"{glob.escape(name)}/**") if file not in taken]


def _expand(given: str, key: str) -> list[Path]:
    if not given or "\0" in given or "://" in given:
        raise UsageError(f"{key} {given!r} is not a path. Name local files; download a data set first.")
    path = Path(os.path.expanduser(given))
    if os.path.isdir(path):
        files = [file for file in _glob(f"{glob.escape(str(path))}/**") if _suffix(file) in (*_ROWS, *_PROSE)]
        if not files:
            raise UsageError(f"{key} '{given}' has no {', '.join(_PROSE + _ROWS)} file. Name others with a glob.")
        return files
    if os.path.isfile(path):
        return [path]
    if os.path.exists(path):
        raise UsageError(f"{key} '{given}' is a pipe or a device, which only one rank could read. Save it to a file.")
    if not (files := _glob(str(path))):
        problem = "matches no file" if glob.escape(given) != given else "does not exist"
        raise UsageError(f"{key} '{given}' {problem}. Paths are relative to {Path.cwd()}.")
    return files


def _glob(pattern: str) -> list[Path]:
    return sorted(Path(name) for name in glob.glob(pattern, recursive=True) if os.path.isfile(name))
