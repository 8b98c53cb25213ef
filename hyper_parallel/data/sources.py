"""One source's files, tokenized and cut into samples."""

from __future__ import annotations

import itertools
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hyper_parallel.data.cache import Append, Cache, Entry
from hyper_parallel.data.config import DataConfig
from hyper_parallel.data.documents import pieces
from hyper_parallel.data.encoding import Document, Encoder
from hyper_parallel.data.files import find_files, passed_over
from hyper_parallel.data.formats import read_documents
from hyper_parallel.data.packing import concatenated, packed, split_for_evaluation
from hyper_parallel.data.samples import Samples, Together
from hyper_parallel.data.streams import APART, JOINED, Stream, write_streams
from hyper_parallel.errors import UsageError
from hyper_parallel.paths import local_path
from hyper_parallel.transport.wire import Json

_LARGE = 1 << 20  # bytes that are worth caching, and reporting progress on
# The other keys decide the tokens of a file.
_NOT_FOR_READING = {"train_path", "eval_path", "eval_ratio", "cache_dir", "max_seq_len", "packing", "too_long"}


class Part(NamedTuple):
    """What a run trains on, or holds out, of one source."""

    source: Source
    samples: Samples | None
    losses: Counter[str]  # as `packed` counts them


class Source:
    """`paths` is the value of the config's `key`; None stands for the built-in text. Making one reads no file."""

    encoder_class = Encoder

    def __init__(self, paths: str | list[str] | None, key: str, settings: DataConfig) -> None:
        self.paths, self.key, self.settings = paths, key, settings
        self.files, self.passed_over = ([], []) if paths is None else self._find(paths)
        self._stats = [path.stat() for path in self.files]
        self._is_large = sum(stat.st_size for stat in self._stats) >= _LARGE
        self._cache = Cache(None)
        if settings.cache_dir is not None:
            self._cache = Cache(local_path(settings.cache_dir, "data.cache_dir"))
        elif self._is_large:
            self._cache = Cache(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hyper_parallel").expanduser())
        self.entry, self.holds_out_last_file = Entry({}, {}), False

    @property
    def streams(self) -> dict[str, Stream]:
        return {name: stream for name in (JOINED, APART) if (stream := Stream.of(self.entry, name))}

    def documents(self) -> list[Iterator[Document]]:
        """Those of all files but the last, and those of the last."""
        if self.paths is None:
            return [pieces([built_in_text()])]
        return [itertools.chain.from_iterable(map(self._read, files)) for files in (self.files[:-1], self.files[-1:])]

    def tokenize(self, encoder: Encoder) -> None:
        settings = self.settings
        packing = "whole" if settings.packing == "none" else settings.packing
        versions = [
            (path.name, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for path, stat in zip(self.files, self._stats)
        ]
        reading = settings.model_dump(mode="json", exclude=_NOT_FOR_READING)
        identity = [type(self).__name__, self.key, versions, reading, packing, encoder.identity]

        def fill(append: Append) -> Json:
            with warnings.catch_warnings(record=True) as doubts:  # or a run that finds the entry would not hear them
                warnings.simplefilter("always", UserWarning)
                facts = write_streams(self.documents(), encoder, packing, self.key if self._is_large else None, append)
            said = [str(doubt.message) for doubt in doubts if doubt.category is UserWarning]
            return {**facts, "notes": list(dict.fromkeys(said)) + facts["notes"]}

        self.entry = (self._cache if self.files else Cache(None)).entry(identity, fill)
        if sum(len(stream.tokens) for stream in self.streams.values()) < 2:
            raise UsageError(f"{self.key} {self.paths!r} is empty. Give a file with text in it.")

    def parts(self, ratio: float, *, may_pack: bool) -> tuple[Part, Part]:
        """Its samples, and those of the share `ratio` at its end. `may_pack` is whether the model can do `whole`."""
        training, held_out = {}, {}
        for name, stream in self.streams.items():
            training[name] = range(len(stream.tokens))
            if ratio and (split := split_for_evaluation(stream, ratio, keeps_chats=name == APART)):
                training[name], held_out[name] = split
        if ratio and not held_out:
            raise UsageError(
                f"data.eval_ratio {ratio} leaves none of {sum(map(len, training.values()))} tokens to train on in "
                f"{self.paths!r}. Add documents, or name others in data.eval_path."
            )
        lasts = [
            (stream, training[name].stop)
            for name, stream in self.streams.items()
            if stream.last_start < len(stream.tokens)
        ]
        self.holds_out_last_file = (
            bool(lasts) and all(stop <= stream.last_start + 1 for stream, stop in lasts) and bool(ratio)
        )
        return self._part(training, may_pack), self._part(held_out, may_pack)

    def _part(self, ranges: dict[str, range], may_pack: bool) -> Part:
        settings, found, losses = self.settings, list[Samples](), Counter[str]()
        if len(ranges.get(JOINED, ())) > 1:
            found.append(concatenated(self.streams[JOINED], ranges[JOINED], settings.max_seq_len, self._cache))
        if APART in ranges:
            alone, cuts = settings.packing == "none" or not may_pack, settings.too_long == "cut"
            samples, losses = packed(
                self.streams[APART], ranges[APART], settings.max_seq_len, alone=alone, cuts=cuts, cache=self._cache
            )
            found += [samples] if samples else []
        return Part(self, Together(found) if len(found) > 1 else next(iter(found), None), losses)

    def _find(self, paths: str | list[str]) -> tuple[list[Path], list[Path]]:
        return find_files(paths, self.key, self.settings), passed_over(paths, self.key, self.settings)

    def _read(self, path: Path) -> Iterator[Document]:
        return read_documents(path, self.settings, self.key)


def built_in_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))
