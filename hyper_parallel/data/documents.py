"""The kinds of document that a corpus holds."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.wire import Json

MOST_ROW_CHARACTERS = 64 << 20
PIECE = 1 << 15  # a tokenizer needs some hundred bytes for each character that it holds
# Places that no tokenizer joins across, best first: after a lone line break, and before a lone space.
_CUTS = re.compile(r"(?s).*\S\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)")


class Piece(NamedTuple):
    """Some of a document's text."""

    text: str
    before: str  # the last characters of the piece before, if there is one
    is_last: bool


class Chat(NamedTuple):
    messages: list[Json]
    tools: Any
    place: str
    options: Json = {}  # noqa: RUF012 (variables for the template; never changed)


class Tokenized(NamedTuple):
    """A row that holds token ids already."""

    ids: Array
    learned: Array | None  # boolean, for each id; None if all are
    place: str


def pieces(blocks: Iterable[str]) -> Iterator[Piece]:
    """One document, without the white space around it."""
    text = before = ""
    for block in blocks:
        text = text + block if text or before else block.lstrip()
        start, end = 0, len(text.rstrip())
        while end - start > PIECE:
            cuts = (pattern.match(text, start, start + PIECE) for pattern in _CUTS)
            stop = next((cut.end() for cut in cuts if cut), start + PIECE)
            yield Piece(text[start:stop], before, False)
            start, before = stop, text[max(0, stop - 2) : stop]
        text = text[start:]
    if text := text.rstrip():
        yield Piece(text, before, True)
