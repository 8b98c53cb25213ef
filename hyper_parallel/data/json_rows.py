"""Streams the objects in JSON Lines or in JSON arrays, however they are laid out.

pyarrow reads no array, and `datasets` reads one whole. Both also force all rows into one schema, which changes the
arguments of tool calls.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hyper_parallel.data.documents import MOST_ROW_CHARACTERS
from hyper_parallel.data.rows import Shapes, check_characters
from hyper_parallel.data.text import read_blocks
from hyper_parallel.errors import UsageError
from hyper_parallel.transport.wire import Json

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # joining files leaves their marks inside
_LONGEST_ATOM = 16  # an error this near the end of what was read may be a cut through `-Infinity` or an escape
_DECODER = json.JSONDecoder()


def json_rows(path: Path, key: str, shapes: Shapes) -> Iterator[tuple[str, Json]]:
    window, array_line = _Window(path, key), 0
    while character := window.next_character():
        if character == ("]" if array_line else "["):
            array_line = 0 if array_line else window.line
            window.move_to(window.start + 1)
            continue
        place = f"{path}, line {window.line}"
        if not isinstance(row := window.value(place), dict):
            raise UsageError(f'{place} is not a JSON object. Write each row as in {{"{shapes.text}": "..."}}.')
        yield place, row
    if array_line:
        raise UsageError(f"{path}, line {array_line} starts an array that never ends. The file is cut short.")


class _Window:
    """As much of a file as the next value needs."""

    def __init__(self, path: Path, key: str) -> None:
        self._blocks, self._text = read_blocks(path, key), ""
        self._columns_before = 0  # of the first line in `_text`
        self.start, self.line = 0, 1

    def move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self.start, position)
        self.start = position

    def next_character(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self.start)
            self.move_to(gap.end() if gap else self.start)
            if self.start < len(self._text) or not self._read_more():
                return self._text[self.start : self.start + 1]

    def value(self, place: str) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self.start)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - _LONGEST_ATOM or error.msg.startswith("Unterminated")
                if may_be_cut and len(self._text) - self.start > MOST_ROW_CHARACTERS:
                    raise UsageError(
                        f"{place} is over the limit of {MOST_ROW_CHARACTERS >> 20} MiB for a row. Split it."
                    ) from None
                if not (may_be_cut and self._read_more()):
                    raise self._invalid(place, self._describe(error)) from None
            except (ValueError, RecursionError):
                raise self._invalid(place, "too large or too deeply nested") from None
            else:
                check_characters(self._text[self.start : end], value, place)
                self.move_to(end)
                return value

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that a long row is parsed only a few times."""
        parts, wanted = [self._text[self.start :]], len(self._text) - self.start
        while wanted >= 0 and (block := next(self._blocks, "")):
            parts.append(block)
            wanted -= len(block)
        if len(parts) > 1:
            self._columns_before = self._column(self.start)
            self._text, self.start = "".join(parts), 0
        return len(parts) > 1

    def _column(self, position: int) -> int:
        line_start = self._text.rfind("\n", 0, position) + 1
        return position - line_start + (0 if line_start else self._columns_before)

    def _describe(self, error: json.JSONDecodeError) -> str:
        if error.pos == self.start:  # a comment, or a Markdown fence
            start = self._text[self.start : self.start + 20].partition("\n")[0]
            return f"{start!r} starts no row"
        below = self._text.count("\n", self.start, error.pos)
        line = f"line {self.line + below}, " if below else ""
        return f"{error.msg.removesuffix(' at')} at {line}column {self._column(error.pos) + 1}"

    @staticmethod
    def _invalid(place: str, problem: str) -> UsageError:
        return UsageError(f"{place} is not valid JSON: {problem}. Mend the row; for prose, set data.format to text.")
