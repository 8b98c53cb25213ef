"""What a file's name says of it: its format, its split, and whether it only describes the data."""

from __future__ import annotations

import re
from pathlib import PurePosixPath

SUFFIXES = {
    **dict.fromkeys(["txt", "text"], "text"),
    **dict.fromkeys(["md", "rst"], "page"),
    **dict.fromkeys(["jsonl", "ndjson", "json", "jsonlines"], "json"),
    **dict.fromkeys(["csv", "tsv"], "csv"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "feather"], "arrow"),
}
_UNREAD = {
    **dict.fromkeys(["html", "htm", "xml", "yaml", "yml", "toml"], "markup"),
    **dict.fromkeys(["zip", "tar", "tgz", "7z", "rar", "xlsx", "xls", "ods", "docx", "pdf", "pkl", "orc"], "binary"),
}
# A part's number, or the letters that `split` gives it, and a compression, in any order.
_PART = r"[._-](?:(?:part|shard|chunk)[._-]?)?\d+(?:-of-\d+)?|\d\d+|\.(?:part[._-]?)?a{1,3}[a-z]|\.[b-e][a-z]"
_NAME = re.compile(
    rf"(?s)(.*)\.({'|'.join([*SUFFIXES, *_UNREAD])})(?:\.(?:gz|gzip|zst|zstd|bz2|xz|snappy))?({_PART})?"
    r"(?:\.(?:gz|zst|zstd|bz2|xz))?"
)
_ABOUT = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|data(set)?[_-]?(card|sheet)|(md5|sha\d+|check)sums?)"
    r"(\.(md|rst|txt|cff|bib))?|(readme|licen[cs]e)[._-][\w.-]{1,12}\.(md|rst|txt)|requirements\.txt"
    r"|((\w+_)?(config|metadata|manifest|schema|stats|statistics)|dataset[_-](infos?|dict|metadata)|croissant|state"
    r"|info|meta|index|tokenizer|vocab|special_tokens_map|added_tokens)\.json"
    r"|metadata\.(jsonl|csv|parquet)|cache-[\da-f]{16}\w*\.arrow"
)
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "validate", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "heldout", "holdout"], "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")


def format_named(name: str) -> str | None:
    return (SUFFIXES | _UNREAD)[found[2]] if (found := _NAME.fullmatch(name.lower())) else None


def is_data(name: str) -> bool:
    return format_named(name) in SUFFIXES.values()


def is_prose(name: str) -> bool:
    return format_named(name) in ("text", "page")


def stem(name: str) -> str:
    """Without the format and the compression, but with the number of the part."""
    return name[: found.end(1)] + (found[3] or "") if (found := _NAME.fullmatch(name.lower())) else name


def is_about_data(name: str) -> bool:
    """A README, a licence, or the files in which libraries describe a data set."""
    return _ABOUT.fullmatch(PurePosixPath(name).name.lower()) is not None


def split_words(name: str) -> list[str | None]:
    """For each word, the split that it names."""
    words = _WORD.findall(re.sub(r"(?i)(held|hold)[ _-]?out", " heldout ", name))
    words = [re.sub(r"(data)?(set)?$", "", word.lower()) for word in words]
    return [_SPLITS.get(word) for word in words if word not in ("", "of", "part", "split")]
