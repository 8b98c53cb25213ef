"""Reads files as the runs of data version 1 did, so that one that resumes goes on with the samples that it began on.

It keeps that version's mistakes on purpose. Nothing here may change, and no new run uses it.
"""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Iterator
from pathlib import Path

from hyper_parallel.data.documents import Chat, pieces
from hyper_parallel.data.encoding import Document, Encoder
from hyper_parallel.data.sources import Source
from hyper_parallel.data.text import read_blocks, read_lines
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import UsageError
from hyper_parallel.transport.arrays import Array

_ROWS, _PROSE = (".jsonl", ".ndjson", ".json"), (".txt", ".text", ".md", ".rst")
_PROBE = "\ue000\ue001"


class _Encoder(Encoder):
    def __init__(self, tokenizer: Tokenizer, template: str | None, vocab_size: int) -> None:
        super().__init__(tokenizer, template, tokenizer.size)  # the width of the ids is part of the fingerprint

    def _ends_to_add(self, ids: Array) -> tuple[list[int], list[int]]:
        return self._tokenizer.start, self._tokenizer.end

    def _answers(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        text = self._chat_template.render_as_given(chat)
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        return text, [self._answer(chat, index, text) for index in turns]

    def _answer(self, chat: Chat, index: int, text: str) -> tuple[int, int]:
        messages = [*chat.messages[:index], {**chat.messages[index], "content": _PROBE}, *chat.messages[index + 1 :]]

        def render(count: int, prompts: bool = False) -> str:
            return self._chat_template.render_as_given(chat._replace(messages=messages[:count]), prompts)

        before, found, after = render(len(messages)).partition(_PROBE)
        if not found:
            return _common(text, render(index, True)), _common(text, render(index + 1))
        later = after[_common(after, render(index + 1).partition(_PROBE)[2]) :]
        return _common(text, before), len(text) - len(later)


class ReleasedSource(Source):
    encoder_class = _Encoder

    def _find(self, paths: str | list[str]) -> tuple[list[Path], list[Path]]:
        found: dict[Path, Path] = {}
        for given in map(os.path.expanduser, [paths] if isinstance(paths, str) else paths):
            is_folder = os.path.isdir(given)
            pattern = glob.escape(given) + "/**" * is_folder if os.path.exists(given) else given
            for path in sorted(map(Path, filter(os.path.isfile, glob.glob(pattern, recursive=True)))):
                if not is_folder or _suffix(path) in (*_ROWS, *_PROSE):
                    found.setdefault(path.resolve(), path)
        return list(found.values()), []

    def _read(self, path: Path) -> Iterator[Document]:
        settings = self.settings
        if settings.format == "text" or (settings.format == "auto" and _suffix(path) not in _ROWS):
            yield from pieces(read_blocks(path, self.key))
            return
        for number, line in read_lines(path, self.key, 64 << 20):
            if line := line.removeprefix("\ufeff").strip():
                yield from self._row(line, f"{path}, line {number}")

    def _row(self, line: str, place: str) -> list[Document]:
        try:
            row = json.loads(line)
            json.dumps(row, ensure_ascii=False).encode()  # it fails on half of a surrogate pair
            if (messages := row.get(self.settings.messages_field)) is None:
                return list(pieces([row[self.settings.text_field]]))
            if "assistant" in [message["role"] for message in messages]:
                return [Chat(messages, row.get("tools"), place)]
        except (ValueError, RecursionError, AttributeError, LookupError, TypeError):
            pass
        raise UsageError(f"{place} is no row that this run can have begun with.")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _common(first: str, second: str) -> int:
    return len(second if first.startswith(second) else os.path.commonprefix([first, second]))  # noqa: RUF071
