"""A run's text as numbered samples."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.cache import Tokens, cached, in_memory
from hyper_parallel.data.config import DataConfig
from hyper_parallel.data.documents import pieces
from hyper_parallel.data.encoding import Encoder
from hyper_parallel.data.files import find_files
from hyper_parallel.data.formats import read_documents
from hyper_parallel.data.text import read_text
from hyper_parallel.data.tokenizer import Tokenizer, tokenizer_of
from hyper_parallel.errors import UsageError
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.transport.arrays import Array

IGNORED = -100  # the label of a position that has no loss
_WORTH_CACHING = 1 << 20  # bytes
_READING = {"format", "row_shape", "text_field", "messages_field", "prompt_field", "completion_field", "roles"}


class Samples:
    """One run of tokens, cut into samples. Each token but the first is a label once, unless it is stored as `~id`."""

    def __init__(self, tokens: Array, length: int) -> None:
        self._tokens, self._length = tokens, length

    def __len__(self) -> int:
        return -(-(len(self._tokens) - 1) // self._length)

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        """Token ids and their labels, int64 and `max_seq_len` long. Beyond the last token, all is padding."""
        run = self._run(index).astype(np.int64)
        ids, labels = np.zeros(self._length, np.int64), np.full(self._length, IGNORED, np.int64)
        count = len(run[1:])
        ids[:count], labels[:count] = np.maximum(run, ~run)[:-1], np.where(run < 0, IGNORED, run)[1:]
        return ids, labels

    def labelled(self, index: int) -> int:
        """How many of a sample's labels count."""
        return int(np.count_nonzero(self._run(index)[1:] >= 0))

    def _run(self, index: int) -> Array:
        return self._tokens[index * self._length : (index + 1) * self._length + 1]


class Corpus(NamedTuple):
    training: Samples
    held_out: Samples | None
    fingerprint: str  # of the training tokens
    tokenizer: Tokenizer
    chat_template: str | None  # if the config names one


def load_corpus(data: DataConfig, model: ModelConfig) -> Corpus:
    tokenizer = tokenizer_of(model)
    template = None
    if data.chat_template_path is not None:
        template = read_text(Path(os.path.expanduser(data.chat_template_path)), "data.chat_template_path", 1 << 20)
    encoder = Encoder(tokenizer, template or tokenizer.chat_template)
    files = {key: find_files(paths, key, data) for key, paths in _named(data).items()}
    if len(files) == 2 and (both := set.intersection(*(set(map(Path.resolve, paths)) for paths in files.values()))):
        raise UsageError(f"'{min(both)}' is in data.train_path too, so data.eval_path does not hold it out.")
    found = {key: _tokens_of(paths, key, data, encoder) for key, paths in files.items()}
    tokens = found.get("data.train_path") or in_memory(encoder(pieces([_built_in_text()])), encoder.dtype)
    if (largest := max(each.largest for each in (tokens, *found.values()))) >= model.vocab_size:
        raise UsageError(
            f"model.vocab_size is {model.vocab_size}, but the text has token {largest}. The tokenizer "
            f"({tokenizer.origin or 'UTF-8 bytes'}) has {tokenizer.size} ids."
        )
    training, held_out = tokens.values, found["data.eval_path"].values if "data.eval_path" in found else None
    if data.eval_ratio:
        cut = len(training) - max(1, round(data.eval_ratio * len(training)))
        if cut < 2:
            raise UsageError(f"data.eval_ratio {data.eval_ratio} leaves none of {len(training)} tokens to train on.")
        training, held_out = training[:cut], training[cut - 1 :]
    if held_out is not None and held_out[1:].max() < 0:
        raise UsageError("The held-out tokens are all prompts, which have no loss. Hold out more.")
    return Corpus(
        Samples(training, data.max_seq_len),
        None if held_out is None else Samples(held_out, data.max_seq_len),
        f"{tokens.fingerprint}:{len(training)}",
        tokenizer,
        template,
    )


def _named(data: DataConfig) -> dict[str, str | list[str]]:
    paths = {"data.train_path": data.train_path, "data.eval_path": data.eval_path}
    return {key: value for key, value in paths.items() if value is not None}


def _tokens_of(files: list[Path], key: str, data: DataConfig, encoder: Encoder) -> Tokens:
    def runs() -> Iterator[Array]:
        return encoder(document for path in files for document in read_documents(path, data, key))

    stats = [path.stat() for path in files]
    if data.cache_dir is None and sum(stat.st_size for stat in stats) < _WORTH_CACHING:
        tokens = in_memory(runs(), encoder.dtype)
    else:
        versions = [
            (str(path.resolve()), path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for path, stat in zip(files, stats)
        ]
        identity = [versions, data.model_dump(include=_READING), encoder.identity]
        tokens = cached(data.cache_dir, identity, runs, encoder.dtype)
    if len(tokens.values) < 2:
        raise UsageError(f"{key} {_named(data)[key]!r} is empty. Give a file with text in it.")
    return tokens


def _built_in_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))
