"""Tells a file's format, and streams the documents in it."""

from __future__ import annotations

import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from hyper_parallel.data.arrow_rows import arrow_rows, parquet_rows
from hyper_parallel.data.config import DataConfig
from hyper_parallel.data.csv_rows import csv_rows, is_table
from hyper_parallel.data.documents import Chat, Piece, Tokenized, pieces
from hyper_parallel.data.json_rows import json_rows
from hyper_parallel.data.names import format_named
from hyper_parallel.data.rows import Shapes
from hyper_parallel.data.text import opened, read_blocks
from hyper_parallel.errors import UsageError

_AS_PROSE = "To learn it as it is written, set data.format to text."
_NO_DATA = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer, not the data. Run `git annex get`",
    rb"outs:\r?\n- (md5|hash|etag): ": "a DVC pointer, not the data. Run `dvc pull`",
    rb"PK\x03\x04": "a zip archive or an Office document. Unpack it, or save it as CSV or text",
    rb"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    rb"(?s).{257}ustar(  )?\0": "a tar archive. Unpack it",
    rb"%PDF-\d|%!PS": "a PDF or PostScript document. Extract its text",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded. Save the rows as JSONL or Parquet",
    rb"SQLite format 3\0": "a SQLite database. Export the rows as JSONL or CSV",
}
_COLUMNAR = {"parquet": rb"PAR1\x15", "arrow": rb"ARROW1\0\0|\xff\xff\xff\xff"}
_MARKUP = {
    r"(?is)(<!--.*?-->\s*)?<(!doctype html|html[\s>]|head>|body[\s>])": "a web page, as a failed download leaves",
    r"(?s)<\?xml\s|<(\w+)\b[^<>]*>\s*<(\w+)\b[^<>]*>.*</\2>\s*<\2[\s>]": "XML",
    r"\{\\rtf\d": "RTF",
    r"(---\n)?((- )?(messages|conversations):\s*- |- (role|from|text|prompt|instruction): .*\n(  |- )\w+: )": "YAML",
}
_CONTROL = re.compile(r"[\x01-\x07\x0e-\x1a\x1c-\x1f]")  # without those of terminals and page layout
_OBJECT = r"""\{\s*(?:"[^"\n]*"|'[^'\n]*')\s*:"""
_JSON = re.compile(rf'(\[\s*)*{_OBJECT}|(\[\s*)+("([^"\\\n]|\\.)*"\s*,\s*"|(-?[\d.]+\s*,\s*){{8}})')
_JSON_LINE = re.compile(rf"(?m)^[ \t\[]*{_OBJECT}.*\}}[ \t\],]*$")


def read_documents(path: Path, settings: DataConfig, key: str) -> Iterator[Piece | Chat | Tokenized]:
    """A text file is one document, and so is each row of the other formats."""
    found, shapes = _format_of(path, settings, key), Shapes(settings)
    if found == "text":
        yield from pieces(read_blocks(path, key))
        return
    read = {"json": json_rows, "csv": csv_rows, "parquet": parquet_rows, "arrow": arrow_rows}[found]
    for place, row in read(path, key, shapes):
        yield from shapes.documents(row, place)
    shapes.finish(f"{key} '{path}'")
    for doubt in shapes.doubts:
        warnings.warn(doubt, stacklevel=2)


def _format_of(path: Path, settings: DataConfig, key: str) -> str:
    with opened(path, key) as file:
        start = file.read(512)
    for mark, problem in _NO_DATA.items():
        if re.match(mark, start):
            raise UsageError(f"{key} '{path}' is {problem}.")
    # These marks are certain, so a format that was set for the other files of a run does not hide them.
    if found := next((name for name, pattern in _COLUMNAR.items() if re.match(pattern, start)), None):
        return found
    if settings.format != "auto":
        return {"jsonl": "json", "tsv": "csv"}.get(settings.format, settings.format)
    if (named := format_named(path.name)) in ("json", "parquet", "arrow"):
        return named
    with contextlib.closing(read_blocks(path, key)) as blocks:
        head = next(blocks, "").lstrip("\ufeff \n")
    if _JSON.match(head) and (named != "csv" or _JSON_LINE.match(head)):
        return "json"
    if len(_CONTROL.findall(head)) > 2 + len(head) // 100:
        raise UsageError(f"{key} '{path}' is full of control characters, so it is not text. {_AS_PROSE}")
    for pattern, problem in _MARKUP.items():
        may_be_meant = (named == "markup" and problem != "YAML") or (named == "page" and problem == "XML")
        if re.match(pattern, head) and not may_be_meant:
            raise UsageError(f"{key} '{path}' is {problem}. Save its content as JSONL or text. {_AS_PROSE}")
    if named == "markup":  # its name hides nothing, and a corpus of code has such files
        warnings.warn(
            f"{key}: {path.suffix} files are learned as they are written, with their markup. If you mean that, set "
            "data.format to text.",
            stacklevel=2,
        )
        return "text"
    if named != "page" and _is_mostly_json(head):
        return "json"
    return "csv" if named == "csv" or (named != "page" and is_table(head, Shapes(settings))) else "text"


def _is_mostly_json(head: str) -> bool:
    """Rows below a comment or the rest of a cut row, or rows that are not objects."""
    lines = [line for line in head.split("\n") if line.strip()]
    if lines and 2 * len(_JSON_LINE.findall(head)) >= len(lines):
        return True
    with contextlib.suppress(ValueError, RecursionError):
        return head.startswith("[") and isinstance(json.loads(lines[0] if lines[0].endswith("]]") else head), list)
    return False
