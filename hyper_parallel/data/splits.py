"""Chooses, among the files of a data set, those of one config and split. It sees names, relative to the root."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from hyper_parallel.data.names import format_named, is_about_data, is_data, is_prose, split_words, stem
from hyper_parallel.data.text import read_text
from hyper_parallel.errors import UsageError, listed

Splits = dict[str, list[str]]
UNSPLIT = ""  # the files that name no split
_SHARD = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}[^/]*")
_FRONT_MATTER = re.compile(r"(?s)\s*---[ \t]*\n(.*?)\n---")
_MOST_METADATA = 16 << 20


def files_of(root: Path, names: list[str], wanted: list[str], *, is_held_out: bool, what: str) -> list[str]:
    """`wanted` holds what followed the colons: a config, a split, or both."""
    configs = _configs(root / "README.md", what) if "README.md" in names else {}
    names = _without_leftovers(root, names, what)
    if wanted and (wanted[0] in configs or len(wanted) > 1):
        if (config := configs.get(wanted[0])) is None:
            raise UsageError(f"{what} has no config {wanted[0]!r}. Its README declares: {listed(configs) or 'none'}.")
        wanted = wanted[1:]
    else:
        config = _default(configs, what)
    splits = _declared(config, names, what) if config else _found(root, names)
    if not (splits := {split: members for split, members in splits.items() if members}):
        return []
    if wanted:
        aliases = (wanted[0], _split_named(wanted[0]) if len(split_words(wanted[0])) == 1 else None)
        splits = {"train": splits[UNSPLIT], **splits} if UNSPLIT in splits else splits
        if not (chosen := next((splits[name] for name in aliases if name and name in splits), None)):
            raise UsageError(f"{what} has no split {wanted[0]!r}, but {listed([*filter(None, splits)])}.")
        return chosen
    if not (chosen := choose(splits, is_held_out=is_held_out, what=what)):
        needed = "validation or test" if is_held_out else "train"
        raise UsageError(
            f"{what} has no {needed} split, but {listed([*filter(None, splits)])}. To use one all the same, add "
            f"':{next(filter(None, splits))}' to the name{'; or set data.eval_ratio' if is_held_out else ''}."
        )
    return chosen


def choose(splits: Splits, *, is_held_out: bool, what: str) -> list[str]:
    """Empty if there is no split for the purpose."""
    for kind in ("validation", "test") if is_held_out else ("train",):
        fitting = [kind] if kind in splits else [name for name in splits if _split_named(name) == kind]
        if len(fitting) > 1:
            raise UsageError(f"{what} has the splits {listed(fitting)}. Choose one, as by adding ':{fitting[0]}'.")
        if fitting:
            return splits[fitting[0]]
    others = [name for name in splits if _split_named(name) is None]
    return splits[others[0]] if len(others) == 1 and (len(splits) == 1 or not is_held_out) else []


def by_name(names: Iterable[str]) -> Splits:
    """The splits that the names of files and their folders tell."""
    told = {name: _told(name) for name in names}
    kinds = {kind for kind, _ in told.values()}
    has_both = "train" in kinds and bool(kinds & {"validation", "test"})
    has_sure_train = ("train", True) in told.values()
    splits: Splits = {}
    for name, (kind, is_sure) in told.items():
        splits.setdefault(kind if is_sure or has_both else UNSPLIT, []).append(name)
    if "train" in splits and (rest := splits.pop(UNSPLIT, None)) and not (has_both and has_sure_train):
        # Beside a full set of splits, another file may be what they were cut from. Here it is more to train on.
        splits["train"] = _merged(told, rest, splits["train"])
    return splits


def _merged(order: Iterable[str], *groups: list[str]) -> list[str]:
    members = set().union(*groups)
    return [name for name in order if name in members]


def _told(name: str) -> tuple[str, bool]:
    """A split, and whether that is sure. Prose has titles such as 'blood test', and folders such as 'dev'."""
    *folders, file = PurePosixPath(name).parts
    for folder in folders:
        if len(words := split_words(folder)) == 1 and words[0]:
            return words[0], not is_prose(name) or folder.lower() in ("train", "validation", "test")
    if is_prose(name):
        words = split_words(stem(file))
        ends = words[-1:] + (words[:1] if format_named(name) == "text" else [])
        return next(filter(None, ends), UNSPLIT), len(words) == 1 or bool(re.search(r"\.[a-z]+$", stem(file)))
    return next(filter(None, map(_split_named, [stem(file), *reversed(folders)])), UNSPLIT), True


def _split_named(name: str) -> str | None:
    return next(filter(None, reversed(split_words(name))), None)


def _found(root: Path, names: list[str]) -> Splits:
    names = [name for name in names if is_data(name) and not is_about_data(name)]
    if (root / "dataset_dict.json").exists():
        return _grouped((name.partition("/")[0], name) for name in names if format_named(name) == "arrow")
    rows = [name for name in names if not is_prose(name)]
    shards = _grouped((found[1], name) for name in rows if (found := _SHARD.fullmatch(name)))
    are_shards = sum(map(len, shards.values())) == len(rows) and len(set(map(posixpath.dirname, rows))) == 1
    if are_shards and any(split_words(name)[:1] == ["train"] for name in shards):
        return shards
    if any(format_named(name) in ("parquet", "arrow") or _told(name)[0] for name in rows):
        names = [name for name in names if format_named(name) != "page"]  # these describe such a data set
    return by_name(names)


def _grouped(pairs: Iterable[tuple[str, str]]) -> Splits:
    splits: Splits = {}
    for split, name in pairs:
        splits.setdefault(split, []).append(name)
    return splits


def _without_leftovers(root: Path, names: list[str], what: str) -> list[str]:
    """`save_to_disk` lists its files. Beside them lie the caches of `map`, and the shards of earlier saves."""
    present = set(names)
    for state in [name for name in names if posixpath.basename(name) == "state.json"]:
        folder = state.removesuffix("state.json")
        try:
            content = json.loads(read_text(root / state, what, _MOST_METADATA))
            saved = {folder + file["filename"] for file in content["_data_files"]}
        except (ValueError, TypeError, KeyError, RecursionError):
            continue  # some other program's
        if missing := saved - present:
            raise UsageError(f"{what} lacks {min(missing)}, which its {state} names. Copy or save it again.")
        names = [name for name in names if name in saved or not name.startswith(folder)]
    return names


def _configs(readme: Path, what: str) -> dict[str, Any]:
    try:
        found = _FRONT_MATTER.match(read_text(readme, what, _MOST_METADATA))
    except UsageError:
        return {}  # not a card, as those are UTF-8
    if not (found and re.search(r"(?m)^configs:", found[1])):
        return {}
    try:
        configs = yaml.safe_load(found[1])["configs"] or []
        # Early cards list only names.
        return {str(config.get("config_name", "default")): config for config in configs if not isinstance(config, str)}
    except (yaml.YAMLError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{what}: the configs in its README.md cannot be read. {' '.join(str(error).split())}"
        ) from None


def _default(configs: dict[str, Any], what: str) -> Any:
    for name, config in configs.items():
        if len(configs) == 1 or name == "default" or config.get("default"):
            return config
    if configs:
        raise UsageError(
            f"{what} has the configs {listed(configs)}. Choose one, as by adding ':{next(iter(configs))}'."
        )
    return None


def _declared(config: Any, names: list[str], what: str) -> Splits:
    folder = str(config.get("data_dir") or "")
    names = [name for name in names if is_data(name)]
    if (files := config.get("data_files")) is None:
        inside = _matching([posixpath.join(folder, "**")], names, what)
        prefix = posixpath.normpath(folder) + "/" if folder.strip("./") else ""
        found = by_name(name.removeprefix(prefix) for name in inside if not is_about_data(name))
        return {split: [prefix + name for name in members] for split, members in found.items()}
    try:
        if not isinstance(files, dict):
            has_splits = isinstance(files, list) and any(isinstance(entry, dict) for entry in files)
            files = {entry["split"]: entry["path"] for entry in files} if has_splits else {"train": files}
        patterns = {
            str(split): [posixpath.join(folder, path) for path in ([paths] if isinstance(paths, str) else paths)]
            for split, paths in files.items()
        }
    except (TypeError, KeyError):
        raise UsageError(f"{what}: each of the data_files in its README.md needs a split and a path.") from None
    return {split: _matching(each, names, what) for split, each in patterns.items()}


def _matching(patterns: list[str], names: Collection[str], what: str) -> list[str]:
    wild = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    found: list[str] = []
    for pattern in map(posixpath.normpath, patterns):
        parts = re.findall(r"(?s)\*\*/?|\[[\w-]+\]|.", pattern)
        try:
            expression = re.compile("".join(wild.get(p) or (p if len(p) > 2 else re.escape(p)) for p in parts))
        except re.error:
            raise UsageError(f"{what}: {pattern!r} in its README.md is not a valid glob.") from None
        found += [name for name in names if name == pattern or (expression.fullmatch(name) and not is_about_data(name))]
    return list(dict.fromkeys(found))
