"""Streams the documents in a file."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hyper_parallel.data.config import DataConfig
from hyper_parallel.data.documents import Chat, Piece, pieces
from hyper_parallel.data.text import read_blocks, read_lines
from hyper_parallel.errors import UsageError
from hyper_parallel.transport.wire import Json

MOST_ROW_CHARACTERS = 64 << 20
_ROWS, _PROSE = (".jsonl", ".ndjson", ".json"), (".txt", ".text", ".md", ".rst")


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
