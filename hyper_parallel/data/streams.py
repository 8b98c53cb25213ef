"""A source's documents as two streams of tokens: those to be concatenated, and those to be kept apart."""

from __future__ import annotations

import hashlib
import sys
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.cache import Append, Entry
from hyper_parallel.data.encoding import Document, Encoded, Encoder
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.wire import Json

JOINED, APART = "joined", "apart"
_FIRST_REPORT, _NEXT_REPORTS = 2.0, 10.0  # seconds


class Stream(NamedTuple):
    tokens: Array
    documents: Array  # for each, where it ends and how many of its tokens after the first are learned
    fingerprint: str
    last_start: int  # where the last group of documents begins
    has_prompts: bool  # whether any token is not learned

    @staticmethod
    def of(entry: Entry, name: str) -> Stream | None:
        if name not in entry.arrays:
            return None
        return Stream(entry.arrays[name], entry.arrays[f"{name} documents"], **entry.facts[name])


def write_streams(
    groups: Iterable[Iterable[Document]], encoder: Encoder, packing: str, what: str | None, append: Append
) -> Json:
    """Fills a cache entry. `what` names the source in reports of progress, if there are to be any."""
    writers = {name: _Writer(name, append) for name in (JOINED, APART)}
    largest, due = 0, time.monotonic() + _FIRST_REPORT
    for documents in groups:
        last_starts = {name: writer.tokens for name, writer in writers.items()}
        for batch in encoder(documents):
            writers[JOINED if packing == "concatenate" or (packing == "auto" and batch.is_text) else APART].add(batch)
            largest = max(largest, int(batch.tokens.max(initial=0)), ~int(batch.tokens.min(initial=0)))
            if what and time.monotonic() > due:
                _report(what, writers.values())
                due = time.monotonic() + _NEXT_REPORTS
    streams = {name: {**writer.facts(), "last_start": last_starts[name]} for name, writer in writers.items()}
    return {"largest": largest, **streams, **encoder.findings()}


def _report(what: str, writers: Iterable[_Writer]) -> None:
    documents, tokens = map(sum, zip(*((writer.documents, writer.tokens) for writer in writers)))
    print(f"Tokenizing {what}: {documents:,} documents and {tokens:,} tokens so far", file=sys.stderr, flush=True)


class _Writer:
    def __init__(self, name: str, append: Append) -> None:
        self._name, self._append = name, append
        self.tokens = self.documents = 0
        self._digests, self._has_prompts = (hashlib.sha256(), hashlib.sha256()), False
        self._labels, self._is_between = 0, True  # of the text that has not ended yet, and whether there is none

    def add(self, batch: Encoded) -> None:
        tokens, ends = batch.tokens, batch.ends
        is_label = np.append(tokens >= 0, False)
        is_label[ends], is_label[0] = False, is_label[0] and not self._is_between  # nothing predicts a first token
        counts = np.append(0, is_label[:-1].cumsum())
        labels = np.diff(counts[ends], prepend=-self._labels)
        self._labels += int(counts[-1] - labels.sum())
        self._is_between = len(ends) > 0 and ends[-1] == len(tokens)
        self._append(self._name, tokens)
        self._append(f"{self._name} documents", rows := np.stack([self.tokens + ends, labels], 1).astype("<i8"))
        for digest, array in zip(self._digests, (tokens, rows)):
            digest.update(array.tobytes())
        self._has_prompts |= bool(tokens.min(initial=0) < 0)
        self.tokens, self.documents = self.tokens + len(tokens), self.documents + len(ends)

    def facts(self) -> Json:
        tokens, documents = (digest.hexdigest() for digest in self._digests)
        return {"fingerprint": tokens + documents * (self._name == APART), "has_prompts": self._has_prompts}
