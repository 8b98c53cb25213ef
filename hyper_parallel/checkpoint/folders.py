"""A folder of checkpoints, such as step-100 and step-200: listing, choosing and removing them."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import os
import re
import warnings
from pathlib import Path

from hyper_parallel.checkpoint import disk
from hyper_parallel.checkpoint.manifest import MANIFEST, has_own_manifest, own_files, read_manifest
from hyper_parallel.checkpoint.reader import Checkpoint, PathLike, as_folder
from hyper_parallel.checkpoint.save import new_marker, wait_for_saves
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.errors import DamagedCheckpointError

_STEP = re.compile(r"step-[0-9]{8}")  # such a folder was a checkpoint, whatever it holds now


def list_checkpoints(folder: PathLike, pattern: str = "*") -> list[Path]:
    """The subfolders that `save_checkpoint` wrote to, whole or not, the newest last. It needs no ranks.

    They are ordered by name, with numbers by their value. Clocks differ between hosts, and copying changes times.
    """
    root = as_folder(folder)
    found = [path for path in root.iterdir() if fnmatch.fnmatchcase(path.name, pattern)] if root.is_dir() else []
    return sorted(filter(_is_ours, found), key=_order)


def latest_checkpoint(folder: PathLike, pattern: str = "*") -> Checkpoint | None:
    """The newest whole checkpoint, if any. Every rank must call it: they share the checking of all its bytes.

    Rank 0 warns of each that it passes over. One from a newer version is an error. If there are some and none is whole,
    it raises `DamagedCheckpointError`, since `None` would start the run anew. A save that was killed does not count.
    """
    everyone = ObjectCollectives("looking for the latest checkpoint")
    everyone.together(wait_for_saves)
    root = everyone.together(functools.partial(as_folder, folder))
    damage: dict[str, str] = {}
    for name, is_ours in reversed(everyone.on_first(lambda: _candidates(root, pattern))):
        try:
            if not is_ours:
                raise DamagedCheckpointError(f"{root / name} has none of a checkpoint's files that can be read.")
            return everyone.together(functools.partial(_verified, root / name, everyone))
        except DamagedCheckpointError as error:
            damage[name] = str(error)
            if everyone.rank == 0:
                what = f"damaged checkpoint {name}. {error}"
                if _never_finished(root / name):
                    what = f"unfinished save {name}. A job that ends while it saves leaves one, and it does no harm."
                warnings.warn(f"Passing over the {what}", stacklevel=2)
    everyone.on_first(lambda: _check_none_is_lost(root, pattern, damage))
    return None


def remove_checkpoint(path: PathLike) -> None:
    """Delete the files that `save_checkpoint` wrote there, and the folder if nothing else is in it. For one rank."""
    folder = as_folder(path)
    if folder.is_symlink() or not _is_ours(folder):
        raise FileNotFoundError(f"{folder} is not a checkpoint's own folder, so nothing was removed.")
    with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
        read_manifest(folder)  # we cannot know the files of a newer format
    if has_own_manifest(folder):
        # First, so that what an interruption leaves is taken neither for whole nor for lost.
        (folder / MANIFEST).rename(new_marker(folder))
        disk.sync_folder(folder)
    for file in reversed(own_files(folder)):  # the marker last
        file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def prune_checkpoints(folder: PathLike, keep: int, pattern: str = "*", *, newest: PathLike | None = None) -> list[Path]:
    """Remove all that is older than the last `keep` whole checkpoints, and return it. For one rank.

    Only manifests and sizes are checked here. So name the one just saved as `newest`: later ones, which a resume may
    have passed over, are then neither counted nor removed.
    """
    if type(keep) is not int or keep < 1:
        raise ValueError(f"keep must be a whole number, 1 or more, not {keep!r}.")
    removed, kept = [], 0
    for path in reversed(list_checkpoints(folder, pattern)):
        if path.is_symlink() or (newest is not None and _order(path) > _order(Path(newest))):
            continue
        if kept == keep:
            remove_checkpoint(path)
            removed.append(path)
        else:
            with contextlib.suppress(DamagedCheckpointError):
                kept += _has_all_files(path)
    return removed[::-1]


def has_only_unfinished_saves(root: Path, pattern: str) -> bool:
    """Or none at all."""
    return all(map(_never_finished, root.glob(pattern)))


def _candidates(root: Path, pattern: str) -> list[tuple[str, bool]]:
    """The names, the newest last, each with whether the folder has files of ours."""
    ours = set(list_checkpoints(root, pattern))
    names = fnmatch.filter(os.listdir(root), pattern) if root.is_dir() else []
    steps = {root / name for name in names if _STEP.fullmatch(name) and (root / name).is_dir()}
    return [(path.name, path in ours) for path in sorted(ours | steps, key=_order)]


def _verified(path: Path, everyone: ObjectCollectives) -> Checkpoint:
    checkpoint = Checkpoint(path)
    checkpoint.verify(part=everyone.rank, parts=everyone.size)
    return checkpoint


def _check_none_is_lost(root: Path, pattern: str, damage: dict[str, str]) -> None:
    lost = {name: text for name, text in damage.items() if not _never_finished(root / name)}
    # Where any name will do, what cannot be entered need not be a checkpoint at all.
    for name in fnmatch.filter(os.listdir(root), pattern) if pattern != "*" and root.is_dir() else ():
        if not (path := root / name).exists():
            lost[name] = f"{path} is a link to nothing."
        elif path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
            lost[name] = f"{path} may not be read by this user."
    if lost:
        newest = max(lost, key=lambda name: _order(Path(name)))
        raise DamagedCheckpointError(
            f"{root} has checkpoints, but none can be read. {lost[newest]} Nothing was changed. If a copy is still "
            "under way or a disk is down, try again later. To start anew, move the whole folder away or choose another."
        )


def _has_all_files(folder: Path) -> bool:
    """By their sizes. Opening thousands would take seconds."""
    files = read_manifest(folder).files
    try:
        return all(os.stat(os.path.join(folder, file.name)).st_size == file.size for file in files)
    except FileNotFoundError:
        return False


def _never_finished(path: Path) -> bool:
    return _is_ours(path) and not has_own_manifest(path) and any(file.suffix == ".partial" for file in own_files(path))


def _is_ours(path: Path) -> bool:
    try:
        return path.is_dir() and (has_own_manifest(path) or bool(own_files(path)))
    except PermissionError:  # such as lost+found
        return False


def _order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
