"""Text as numbered samples."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

import numpy as np

from hyper_parallel.errors import UsageError
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.text import read_text
from hyper_parallel.transport.arrays import Array

IGNORED = -100  # the label of a position that has no loss
MOST_BYTES = 1 << 30


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        """Token ids and the label of each, the next token or IGNORED. Both are int64 and `max_seq_len` long."""

    def labelled(self, index: int) -> int:
        """How many of a sample's labels count."""


class PackedTokens:
    """One run of tokens, cut into samples. Each token but the first is a label once; the last sample is padded."""

    def __init__(self, tokens: Array, length: int) -> None:
        self._tokens, self._length = tokens, length

    def __len__(self) -> int:
        return -(-(len(self._tokens) - 1) // self._length)

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        start, count = index * self._length, self.labelled(index)
        ids, labels = np.zeros(self._length, np.int64), np.full(self._length, IGNORED, np.int64)
        ids[:count], labels[:count] = self._tokens[start : start + count], self._tokens[start + 1 : start + count + 1]
        return ids, labels

    def labelled(self, index: int) -> int:
        return min(self._length, len(self._tokens) - 1 - index * self._length)


def load_samples(config: Config) -> Samples:
    path = config.data.train_path
    text = _built_in_text() if path is None else read_text(Path(path).expanduser(), "data.train_path", MOST_BYTES)
    if not text.strip():
        raise UsageError(f"data.train_path '{path}' is empty. Give a file with text in it.")
    tokens = np.frombuffer(f"{text.strip()}\n".encode(), np.uint8)
    if tokens.max() >= config.model.vocab_size:
        raise UsageError(
            f"model.vocab_size is {config.model.vocab_size}, but the text has token {tokens.max()}. Tokens are UTF-8 "
            "bytes, so use 256."
        )
    return PackedTokens(tokens, config.data.max_seq_len)


def _built_in_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))
