"""Text to token ids and back: UTF-8 bytes, or a Hugging Face tokenizer."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.errors import as_usage_error
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.models.huggingface.source import (
    CONFIG,
    TOKENIZER,
    Source,
    byte_tokenizer_files,
    hf_library,
    token_ids,
    tokenizer_files,
    with_config,
)
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.wire import Json


class Tokenizer:
    """UTF-8 bytes, which need no files and no library."""

    def __init__(self) -> None:
        self.origin: str | None = None  # names it from any working directory
        self.size, self.digest = 256, "bytes"
        self.start: list[int] = []  # before each document
        self.end = [ord("\n")]  # after each
        self.stops: set[int] = set()  # where sampling ends
        self.special: dict[str, str] = {}  # such as eos_token, for a chat template
        self.chat_template: str | None = None

    def encode(self, texts: Sequence[str]) -> list[Array]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def locate(self, texts: Sequence[str]) -> list[tuple[Array, Array]]:
        """For each text, its ids, and the range of characters that each stands for, as [tokens, 2]."""
        starts = [(ids, np.cumsum(ids >> 6 != 2) - 1) for ids in self.encode(texts)]  # 0b10... continues a character
        return [(ids, np.stack([start, start + 1], 1)) for ids, start in starts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        """What an exported model needs of it."""
        return byte_tokenizer_files()

    def token_ids(self) -> Json:
        """The keys of config.json that depend on it."""
        return token_ids(None)


class _Pretrained(Tokenizer):
    def __init__(self, file: Path, source: Source | None) -> None:
        super().__init__()
        self._source, self._content = source, file.read_bytes()
        self._inner = _parse(self._content, file)
        self.origin = str(source.folder or source.name) if source else str(file.absolute())
        self.size = max(self._inner.get_vocab().values(), default=0) + 1
        self.digest = hashlib.sha256(self._content).hexdigest()
        probe = self._inner.encode("a")
        self.start = probe.ids[: next((i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None), 0)]
        self.end = self.encode(["\n"])[0].tolist()
        if source:
            self._read_settings(source)

    def encode(self, texts: Sequence[str]) -> list[Array]:
        return [np.array(each.ids, np.int64) for each in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def locate(self, texts: Sequence[str]) -> list[tuple[Array, Array]]:
        found = self._inner.encode_batch(texts, add_special_tokens=False)
        return [(np.array(each.ids, np.int64), np.array(each.offsets).reshape(-1, 2)) for each in found]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def files(self) -> dict[str, bytes]:
        return tokenizer_files(self._source) if self._source else with_config({TOKENIZER: self._content})

    def token_ids(self) -> Json:
        ids = token_ids(self._source)
        for key in ids:
            if ids[key] is None and (token := self.special.get(key.removesuffix("_id"))):
                ids[key] = self._inner.token_to_id(token)
        return ids

    def _read_settings(self, source: Source) -> None:
        settings = {**(source.json("special_tokens_map.json") or {}), **(source.json("tokenizer_config.json") or {})}
        for name, token in settings.items():
            token = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(token, str):
                self.special[name] = token
        ends = [self._inner.token_to_id(self.special.get("eos_token", ""))]
        for name in (CONFIG, "generation_config.json"):
            given = (source.json(name) or {}).get("eos_token_id")
            ends += given if isinstance(given, list) else [given]
        known = [end for end in ends if isinstance(end, int) and 0 <= end < self.size]
        self.end, self.stops = known[:1] or self.end, set(known)
        template = settings.get("chat_template")
        if file := source.file("chat_template.jinja"):
            template = file.read_text(encoding="utf-8")
        elif isinstance(template, list):
            template = next(
                (t.get("template") for t in template if isinstance(t, dict) and t.get("name") == "default"), None
            )
        self.chat_template = template if isinstance(template, str) else None


def load_tokenizer(name: str | None, what: str, *, as_written: bool = False) -> Tokenizer:
    """`name` is a tokenizer.json, its folder or a hub name. `what` names it in errors."""
    if name is None:
        return Tokenizer()
    with as_usage_error(f"{what}: "):
        path = Path(os.path.expanduser(name))
        if path.is_file():
            return _Pretrained(path, Source(path.parent) if path.name == TOKENIZER else None)
        if path.suffix == ".json":
            raise FileNotFoundError(f"'{name}' does not exist. Paths are relative to {Path.cwd()}.")
        source = Source(name)
        if (file := source.file(TOKENIZER)) is None:
            raise FileNotFoundError(
                f"Found no {TOKENIZER} in '{name}'. transformers' AutoTokenizer can write one from older formats."
            )
        return _Pretrained(file, source)


def tokenizer_of(model: ModelConfig, *, as_written: bool = False) -> Tokenizer:
    """The one named, else the one that comes with the weights, else bytes."""
    if model.tokenizer_path is None and model.weights_path is not None:
        with as_usage_error("model.weights_path: "):
            has_one = any(map(Source(model.weights_path).file, (TOKENIZER, "tokenizer.model", "vocab.json")))
        if has_one:
            return load_tokenizer(model.weights_path, "model.weights_path", as_written=as_written)
    return load_tokenizer(model.tokenizer_path, "model.tokenizer_path", as_written=as_written)


def _parse(content: bytes, file: Path) -> Any:
    library = hf_library("tokenizers", "A tokenizer")
    try:
        inner = library.Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # it raises nothing narrower
        raise ValueError(f"{file} is not a {TOKENIZER}: {error}.") from None
    inner.no_truncation()  # a file may have been saved with these on
    inner.no_padding()
    return inner
