"""Finds a corpus's files, and streams the documents in them."""

from __future__ import annotations

import codecs
import contextlib
import glob
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hyper_parallel.data.config import DataConfig
from hyper_parallel.errors import UsageError
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.wire import Json

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BLOCK = 1 << 16
# No valid text decodes to a lone surrogate. Marking bad bytes with one, and raising later, tells their line.
_BAD, _MARK_BAD = "\udc80", "hyper_parallel.mark"
MOST_ROW_CHARACTERS = 64 << 20
PIECE = 1 << 15  # a tokenizer needs some hundred bytes for each character that it holds
_ROWS, _PROSE = (".jsonl", ".ndjson", ".json"), (".txt", ".text", ".md", ".rst")
# Places that no tokenizer joins across, best first: after a lone line break, and before a lone space.
_CUTS = re.compile(r"(?s).*\S\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)")


codecs.register_error(_MARK_BAD, lambda error: (_BAD, getattr(error, "end", 0)))


def read_text(path: Path, what: str, most_characters: int) -> str:
    blocks: list[str] = []
    for block in read_blocks(path, what):
        blocks.append(block)
        if len(blocks) * _BLOCK > most_characters:
            raise UsageError(f"{what} '{path}' is over the limit of {most_characters >> 20} MiB. Check the path.")
    return "".join(blocks)


def read_lines(path: Path, what: str, most_characters: int) -> Iterator[tuple[int, str]]:
    """Each line with its number. `most_characters` is the limit for one."""
    number, parts = 1, list[str]()
    for block in read_blocks(path, what):
        *lines, rest = block.split("\n")
        for line in lines:
            yield number, "".join([*parts, line])
            number, parts = number + 1, []
        parts.append(rest)
        if (len(parts) - 1) * _BLOCK > most_characters:
            raise UsageError(f"{path}, line {number} is over the limit of {most_characters >> 20} MiB. Split it.")
    yield number, "".join(parts)


def read_blocks(path: Path, what: str) -> Iterator[str]:
    """The text in pieces, with "\\n" line ends and no byte-order mark. `what` names the file in errors."""
    line = 1
    with _opened(path, what) as file:
        while block := file.read(_BLOCK):
            if "\0" in block:
                raise UsageError(
                    f"{what} '{path}' holds NUL bytes: it is binary, or UTF-16 with no mark. Save it as UTF-8 text."
                )
            if _BAD in block:
                line += block.count("\n", 0, block.index(_BAD))
                encoding = file.encoding.removesuffix("-sig").upper()
                raise UsageError(f"{what} '{path}' is not valid {encoding} at line {line}. Save it as UTF-8.")
            line += block.count("\n")
            yield block


@contextlib.contextmanager
def _opened(path: Path, what: str) -> Iterator[io.TextIOWrapper]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            start = raw.peek(4)
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
            yield io.TextIOWrapper(raw, encoding, _MARK_BAD)
    except UsageError:
        raise
    except FileNotFoundError:
        raise UsageError(f"{what} '{path}' does not exist. Paths are relative to {Path.cwd()}.") from None
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise UsageError(f"{what} '{path}' cannot be read: {getattr(error, 'strerror', None) or error}.") from None


class Piece(NamedTuple):
    """Some of a document's text."""

    text: str
    before: str  # the last characters of the piece before, if there is one
    is_last: bool


class Chat(NamedTuple):
    messages: list[Json]
    tools: Any
    place: str


class Tokenized(NamedTuple):
    """A row that holds token ids already."""

    ids: Array
    learned: Array | None  # boolean, for each id; None if all are
    place: str


def find_files(paths: str | Sequence[str], key: str) -> list[Path]:
    """In the order given, and by name within a folder or glob. A file that is named twice comes once."""
    found: dict[Path, Path] = {}
    for given in [paths] if isinstance(paths, str) else paths:
        for path in _expand(given, key):
            found.setdefault(path.resolve(), path)
    return list(found.values())


def read_documents(path: Path, settings: DataConfig, key: str) -> Iterator[Piece | Chat]:
    """A text file is one document, and so is each row of JSONL."""
    if not holds_rows(path, settings):
        yield from pieces(read_blocks(path, key))
        return
    for number, line in read_lines(path, key, MOST_ROW_CHARACTERS):
        if line := line.removeprefix("\ufeff").strip():  # joining files leaves their marks inside
            yield from _row(line, settings, f"{path}, line {number}")


def holds_rows(path: Path, settings: DataConfig) -> bool:
    return _suffix(path) in _ROWS if settings.format == "auto" else settings.format == "jsonl"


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


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _row(line: str, settings: DataConfig, place: str) -> Iterator[Piece | Chat]:
    try:
        row = json.loads(line)
        if "\\ud" in line or "\\uD" in line:
            json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise UsageError(f"{place} has half of a surrogate pair, which is no character. Remove it.") from None
    except (ValueError, RecursionError) as error:
        problem = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise UsageError(
            f"{place} is not valid JSON: {problem}. JSONL has one object a line; for prose, set data.format to text."
        ) from None
    if not isinstance(row, dict):
        raise UsageError(f'{place} is not a JSON object. Write one a line, as in {{"{settings.text_field}": "..."}}.')
    if (messages := row.get(settings.messages_field)) is not None:
        yield Chat(_checked_messages(messages, f"{place}: {settings.messages_field!r}"), row.get("tools"), place)
    elif isinstance(text := row.get(settings.text_field), str):
        yield from pieces([text])
    elif settings.text_field in row:
        raise UsageError(f"{place}: {settings.text_field!r} must be a string, not {json.dumps(text):.40}.")
    else:
        raise UsageError(
            f"{place} has neither {settings.text_field!r} nor {settings.messages_field!r}, but {list(row)!s:.120}. "
            "Set data.text_field or data.messages_field."
        )


def _checked_messages(messages: Any, what: str) -> list[Json]:
    for message in messages if isinstance(messages, list) else [{}]:
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not (has_role and (isinstance(message.get("content"), str) or message.get("tool_calls"))):
            raise UsageError(f'{what} must be a list of {{"role": "...", "content": "..."}}.')
    if not any(message["role"] == "assistant" for message in messages):
        raise UsageError(f"{what} has no message with the role 'assistant', so there is nothing to learn from it.")
    return list(messages)
