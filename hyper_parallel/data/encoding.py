"""Turns a stream of documents into one of tokens. A token that is not to be learned is stored as `~id`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from hyper_parallel.data.chat import ChatTemplate
from hyper_parallel.data.documents import Chat, Piece
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.transport.arrays import Array

_BATCH_CHARACTERS, _BATCH_CHATS = 1 << 19, 64  # enough to keep the tokenizer's threads busy


class Encoder:
    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.dtype = np.dtype("<i2" if tokenizer.size <= 1 << 15 else "<i4")
        # All that decides its output, as JSON.
        self.identity = [tokenizer.digest, tokenizer.start, tokenizer.end, tokenizer.special, template]

    def __call__(self, documents: Iterable[Piece | Chat]) -> Iterator[Array]:
        for kind, run in itertools.groupby(documents, type):
            for batch in _batches(run):
                parts = self._chats(batch) if kind is Chat else self._pieces(batch)
                yield np.concatenate(list(parts), dtype=self.dtype, casting="unsafe")

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._template, self._tokenizer)

    def _pieces(self, pieces: list[Piece]) -> Iterator[Array]:
        tokenizer = self._tokenizer
        start, end = np.array(tokenizer.start), np.array(tokenizer.end)
        for piece, ids in zip(pieces, tokenizer.encode([piece.before + piece.text for piece in pieces])):
            if piece.before:
                # Some tokenizers mark the start of a text. That mark falls on the lead-in, and goes with it.
                (lead,) = tokenizer.encode([piece.before])
                is_clean_cut = np.array_equal(ids[: len(lead)], lead)
                yield ids[len(lead) :] if is_clean_cut else tokenizer.encode([piece.text])[0]
            else:
                yield from (start, ids)
            if piece.is_last:
                yield end

    def _chats(self, chats: list[Chat]) -> Iterator[Array]:
        texts, answers = zip(*map(self._chat_template.with_answers, chats))
        for (ids, ranges), spans in zip(self._tokenizer.locate(texts), answers):
            learned = np.any([(ranges[:, 1] > start) & (ranges[:, 0] < stop) for start, stop in spans], 0)
            yield np.where(learned, ids, ~ids.astype(np.int64))


def _batches(documents: Iterable[Piece | Chat]) -> Iterator[list[Any]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document.text) + 64 if isinstance(document, Piece) else _BATCH_CHARACTERS // _BATCH_CHATS
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
