"""Finds the files that a config's paths name."""

from __future__ import annotations

import collections
import glob
import itertools
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hyper_parallel.data.config import DataConfig
from hyper_parallel.data.csv_rows import has_known_columns
from hyper_parallel.data.hub import Repository
from hyper_parallel.data.names import SUFFIXES, format_named, is_about_data, is_prose, stem
from hyper_parallel.data.rows import Shapes
from hyper_parallel.data.splits import by_name, choose, files_of
from hyper_parallel.errors import UsageError, listed
from hyper_parallel.paths import local_path

_HUB = "hf://datasets/"
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")
_QUALIFIED = re.compile(r"(?s)(.+?)((?::[^:/\\]+){0,2})")  # NAME:CONFIG:SPLIT
_SHARD = re.compile(r"(.*?)\d+-of-(\d+)")


class _Found(NamedTuple):
    taken: list[Path]
    left: list[Path]
    doubts: Sequence[str] = ()


def find_files(paths: str | Sequence[str], key: str, settings: DataConfig) -> list[Path]:
    """In the order given, and by name within a folder or glob. A file that is named twice comes once."""
    files: dict[Path, Path] = {}
    for found in _each(paths, key, settings):
        for doubt in found.doubts:
            warnings.warn(doubt, stacklevel=2)
        for path in found.taken:
            files.setdefault(path.resolve(), path)
    return list(files.values())


def passed_over(paths: str | Sequence[str], key: str, settings: DataConfig) -> list[Path]:
    """The files of the folders, globs and data sets that are not read. Those on the hub were not downloaded."""
    found = _each(paths, key, settings)
    taken = {path.resolve() for each in found for path in each.taken}
    return list(dict.fromkeys(path for each in found for path in each.left if path.resolve() not in taken))


def _each(paths: str | Sequence[str], key: str, settings: DataConfig) -> list[_Found]:
    return [_expand(given, key, settings) for given in ([paths] if isinstance(paths, str) else paths)]


def _expand(given: str, key: str, settings: DataConfig) -> _Found:
    what, is_on_hub = f"{key} '{given}'", given.startswith(_HUB)
    path = Path(given) if os.path.exists(given) else local_path(given.removeprefix(_HUB), key)
    if not is_on_hub and os.path.isfile(path):
        return _Found([path], [])
    qualified = _QUALIFIED.fullmatch(str(path))
    assert qualified is not None
    name, wanted = (str(path), []) if os.path.isdir(path) else (qualified[1], qualified[2].split(":")[1:])
    if not is_on_hub:
        if os.path.isdir(name):
            return _in_folder(Path(name), wanted, key, settings, what)
        if os.path.exists(path):
            raise UsageError(f"{what} is a pipe or a device, which only one rank could read. Save it to a file.")
        if files := _glob(str(path)):
            return _among_matches(files, path, key, what)
    problem = "matches no file" if glob.escape(given) != given else "does not exist"
    absent = f"{what} {problem}. Paths are relative to {Path.cwd()}."
    if on_hub := _HUB_NAME.fullmatch(name):
        is_local = given.startswith(".") or os.path.lexists(name.partition("/")[0]) or format_named(name)
        if is_on_hub or not is_local:
            repository = Repository(on_hub[1], on_hub[2], absent)
            names = [name for name in repository.names if "/." not in f"/{name}"]
            chosen, doubts = _chosen(repository.root, names, wanted, key, what)
            return _Found(repository.fetch(chosen), _rest(repository.root, names, chosen), doubts)
    raise UsageError(f"{what} must be {_HUB}OWNER/NAME, and then perhaps :CONFIG and :SPLIT." if is_on_hub else absent)


def _in_folder(root: Path, wanted: list[str], key: str, settings: DataConfig, what: str) -> _Found:
    names = [file.relative_to(root).as_posix() for file in _glob(f"{glob.escape(str(root))}/**")]
    chosen, doubts = _chosen(root, names, wanted, key, what)
    tables, shapes = [name for name in chosen if format_named(name) == "csv"], Shapes(settings)
    if len(tables) < len(chosen) and (unknown := {n for n in tables if not has_known_columns(root / n, key, shapes)}):
        chosen = [name for name in chosen if name not in unknown]
        doubts.append(f"{what}: passing over {_some(sorted(unknown))}, for want of known columns. Name one to see why.")
    return _Found([root / name for name in chosen], _rest(root, names, chosen), doubts)


def _chosen(root: Path, names: list[str], wanted: list[str], key: str, what: str) -> tuple[list[str], list[str]]:
    """The files to read, and what the user should be told about them."""
    if not (chosen := files_of(root, names, wanted, is_held_out=key == "data.eval_path", what=what)):
        raise UsageError(
            f"{what} has no .{', .'.join(SUFFIXES)} file of data{f', only {_some(names)}' if names else ''}. "
            "Name others with a glob."
        )
    doubts = []
    if all(map(is_prose, chosen)) and (unread := [name for name in names if format_named(name) == "binary"]):
        doubts.append(f"{what}: only its text files are read, and not {_some(unread)}. Unpack or convert those.")
    if copies := _copies(chosen):
        chosen = [name for name in chosen if name not in copies]
        doubts.append(f"{what}: passing over {_some(copies)}, as the same data in another format. Else, list each.")
    shards = collections.Counter(found.groups() for name in chosen if (found := _SHARD.match(name)))
    for (prefix, total), count in shards.items():
        if count < int(total):
            doubts.append(f"{what} has only {count} of the {int(total)} files {prefix}*. Fetch the rest.")
    return chosen, doubts


def _copies(names: list[str]) -> list[str]:
    """Of rows that differ only in their format or compression, all but the file that is most exact."""
    order = [*SUFFIXES.values()]
    best: dict[str, str] = {}
    rows = sorted((name for name in names if not is_prose(name)), key=lambda n: order.index(format_named(n) or ""))
    for name in rows:
        best.setdefault(stem(name), name)
    return [name for name in rows if best[stem(name)] != name]


def _among_matches(files: list[Path], pattern: Path, key: str, what: str) -> _Found:
    """A glob keeps what it singles out, be that READMEs or test files. Of a mixture, it keeps one split."""
    root = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, pattern.parts))
    names = [file.relative_to(root).as_posix() for file in files]
    data = [name for name in names if not is_about_data(name)]
    if not data and not is_about_data(pattern.name.replace("*", "").rstrip(".")):
        raise UsageError(f"{what} matches only {_some(names)}, which describes data. To learn it, name it.")
    splits = by_name(data or names)
    chosen = choose(splits, is_held_out=key == "data.eval_path", what=what) or data or names
    return _Found([root / name for name in chosen], _rest(root, names, chosen))


def _rest(root: Path, names: list[str], chosen: list[str]) -> list[Path]:
    return [root / name for name in sorted(set(names) - set(chosen))]


def _some(names: list[str]) -> str:
    return listed(names, most=5)


def _glob(pattern: str) -> list[Path]:
    return sorted(Path(name) for name in glob.glob(pattern, recursive=True) if os.path.isfile(name))
