"""Turns a stream of documents into one of tokens. A token that is not to be learned is stored as `~id`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.chat import ChatTemplate
from hyper_parallel.data.documents import Chat, Piece, Tokenized
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import UsageError
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.wire import Json

Document = Piece | Chat | Tokenized
_BATCH_CHARACTERS, _BATCH_ROWS = 1 << 19, 64  # enough to keep the tokenizer's threads busy


class Encoded(NamedTuple):
    """Some documents of one kind. A text may begin in an earlier batch, and end in a later one."""

    tokens: Array
    ends: Array  # in `tokens`, of the documents that end here
    is_text: bool


class Encoder:
    """For one pass over some files, whose chats it keeps notes on."""

    def __init__(self, tokenizer: Tokenizer, template: str | None, vocab_size: int) -> None:
        self._tokenizer, self._template, self._vocab_size = tokenizer, template, vocab_size
        self._dtype = np.dtype("<i2" if max(tokenizer.size, vocab_size) <= 1 << 15 else "<i4")
        self._has_chats = False
        # All that decides its output, as JSON.
        self.identity = [tokenizer.digest, tokenizer.start, tokenizer.end, tokenizer.special, template, self._dtype.str]

    def __call__(self, documents: Iterable[Document]) -> Iterator[Encoded]:
        ways: dict[type, Callable[[Any], Iterable[Array]]] = {Piece: self._texts, Chat: self._chats}
        for kind, run in itertools.groupby(documents, type):
            for batch in _batches(run):
                parts = list(ways.get(kind, self._rows)(batch))
                ends = np.cumsum(list(map(len, parts)))[[getattr(each, "is_last", True) for each in batch]]
                yield Encoded(np.concatenate(parts, dtype=self._dtype, casting="unsafe"), ends, kind is Piece)

    def findings(self) -> Json:
        """What the chats so far have shown of their template."""
        if not self._has_chats:
            return {"notes": [], "turn_ends": None}
        return {"notes": self._chat_template.notes(), "turn_ends": self._chat_template.turn_ends()}

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._template, self._tokenizer)

    def _answers(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        return self._chat_template.with_answers(chat)

    def _ends_to_add(self, ids: Array) -> tuple[list[int], list[int]]:
        """The start and end tokens that a text does not spell out itself."""
        start, end = self._tokenizer.start, self._tokenizer.end
        return start * (ids[: len(start)].tolist() != start), end * (ids[len(ids) - len(end) :].tolist() != end)

    def _texts(self, pieces: list[Piece]) -> Iterator[Array]:
        tokenizer = self._tokenizer
        for piece, ids in zip(pieces, tokenizer.encode([piece.before + piece.text for piece in pieces])):
            if piece.before:
                # Some tokenizers mark the start of a text. That mark falls on the lead-in, and goes with it.
                (lead,) = tokenizer.encode([piece.before])
                is_clean_cut = np.array_equal(ids[: len(lead)], lead)
                ids = ids[len(lead) :] if is_clean_cut else tokenizer.encode([piece.text])[0]
            start, end = self._ends_to_add(ids)
            parts = start * (not piece.before), ids, end * piece.is_last
            yield np.concatenate(parts, dtype=self._dtype, casting="unsafe")

    def _chats(self, chats: list[Chat]) -> Iterator[Array]:
        self._has_chats = True
        texts, answers = zip(*map(self._answers, chats))
        for (ids, ranges), spans in zip(self._tokenizer.locate(texts), answers):
            learned = np.zeros(len(ids), bool)
            for start, stop in spans:
                learned |= (ranges[:, 1] > start) & (ranges[:, 0] < stop)
            yield np.where(learned, ids, ~ids.astype(np.int64))

    def _rows(self, rows: list[Tokenized]) -> Iterator[Array]:
        for ids, learned, place in rows:
            if (largest := ids.max(initial=0)) >= self._vocab_size:
                raise UsageError(
                    f"{place} has token {largest}, but model.vocab_size is {self._vocab_size}. Name the model or the "
                    "tokenizer that these ids are from."
                )
            yield ids if learned is None else np.where(learned, ids, ~ids.astype(np.int64))


def _batches(documents: Iterable[Document]) -> Iterator[list[Any]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document.text) + 64 if isinstance(document, Piece) else _BATCH_CHARACTERS // _BATCH_ROWS
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
