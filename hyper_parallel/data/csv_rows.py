"""Streams the rows of CSV and TSV. Every cell stays text.

This takes Python's reader: pyarrow's tells no line, and joins the rows after a quote that was never closed.
"""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hyper_parallel.data.documents import MOST_ROW_CHARACTERS
from hyper_parallel.data.rows import Shapes
from hyper_parallel.data.text import read_blocks, read_lines
from hyper_parallel.errors import UsageError
from hyper_parallel.transport.wire import Json

_DELIMITERS = ",\t;|"
_DECLARED = re.compile(r'(?i)\s*"?sep=([^"\n])"?[,;\t]*\n')  # Excel's
_MOST_ROWS_ABOVE = 20
_QUOTING = 'A cell that holds the separator, a line break or a quote goes in quotes, as in "Say ""yes"", then go".'


class _Header(NamedTuple):
    names: list[str]
    line: int
    delimiter: str
    is_spaced: bool  # as in `a, b`


def csv_rows(path: Path, key: str, shapes: Shapes) -> Iterator[tuple[str, Json]]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_CHARACTERS))
    if not (head := _head(path, key)).strip():
        return
    if (header := _header(head, shapes, "\t" if ".tsv" in path.name.lower() else ",")) is None:
        names = max((next(filter(any, _sample(head, each)), []) for each in _DELIMITERS), key=len)
        problem = shapes.unknown([name.strip() for name in names], f"{path} is a table whose header")
        raise UsageError(f"{problem} For prose, set data.format to text.")
    names, width = header.names, len(header.names)
    if twice := [name for name in names if shapes.reads(name) and names.count(name) > 1]:
        raise UsageError(f"{path}, line {header.line} has two columns named {twice[0]!r}. Rename one.")
    lines = (f"{line}\n" for _, line in read_lines(path, key, MOST_ROW_CHARACTERS))
    lines = (line.removeprefix("\ufeff") for line in itertools.islice(lines, header.line, None))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    while True:
        place = f"{path}, line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(
                f"{place} has a quote that is not closed at its cell's end ({error}). {_QUOTING}"
            ) from None
        if cells is None:
            return
        # Joining files repeats the header, and copying from Markdown leaves a fence.
        if not _filled(cells) or cells == ["```"] or (cells[0].strip() == names[0] and _names(cells) == names):
            continue
        if len(cells) < width or _filled(cells[width:]):
            other = " If that is not the separator, start the file with a line such as sep=;" if width == 1 else ""
            raise UsageError(f"{place} has {len(cells)} cells, but the header has {width}. {_QUOTING}{other}")
        yield place, dict(zip(names, cells))


def has_known_columns(path: Path, key: str, shapes: Shapes) -> bool:
    with contextlib.suppress(UsageError):
        return _header(_head(path, key), shapes, ",") is not None
    return False


def is_table(head: str, shapes: Shapes) -> bool:
    """Whether the start of a file that is not named as a table is one. Prose has spaces after its commas."""
    if _DECLARED.match(head):
        return True
    header = _header(head, shapes, ",")
    if header and len(header.names) > 1 and not header.is_spaced:
        return True
    for delimiter in _DELIMITERS:
        rows = [cells for cells in _sample(head, delimiter) if _filled(cells)]
        # Titles, and a last row that is cut, may have another width.
        width = statistics.mode(map(len, rows or [[]]))
        even = [cells for cells in rows if len(cells) == width and _filled(cells) > 1]
        tight = [cells for cells in even if not any(cell.startswith(" ") for cell in cells)]
        if len(tight) > max(1, 0.7 * len(rows)) and any(cells[0] for cells in tight):
            return True
    return False


def _head(path: Path, key: str) -> str:
    with contextlib.closing(read_blocks(path, key)) as blocks:
        return next(blocks, "")


def _sample(head: str, delimiter: str) -> Iterator[list[str]]:
    return itertools.islice(_lenient(head, delimiter), 100)


def _lenient(head: str, delimiter: str, *, is_spaced: bool = False) -> Any:
    return csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=is_spaced)


def _header(head: str, shapes: Shapes, usual: str) -> _Header | None:
    """The first row that names a shape and is wider than the titles above it, by the delimiter that makes it widest."""
    found: list[_Header] = []
    declared = _DECLARED.match(head)
    for delimiter in declared[1] if declared else usual + _DELIMITERS:
        reader, widest = _lenient(head, delimiter, is_spaced=True), 1
        for cells in itertools.islice(filter(_filled, reader), _MOST_ROWS_ABOVE):
            names, count = _names(cells), _filled(cells)
            if (count > widest or (widest == 1 and not found)) and shapes.knows(names):
                is_spaced = f"{delimiter} " in head.split("\n")[reader.line_num - 1]
                found.append(_Header(names, reader.line_num, delimiter, is_spaced))
                if count > 1 or len(names) > 1:
                    break
            if not (declared and reader.line_num == declared[0].count("\n")):
                widest = max(widest, 1 if cells[0].startswith("#") else count)
    return max(found, key=lambda header: len(header.names), default=None)


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
