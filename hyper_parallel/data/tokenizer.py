"""Text to token ids and back: UTF-8 bytes, or a Hugging Face tokenizer."""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hyper_parallel.errors import as_usage_error
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.models.huggingface.source import (
    CONFIG,
    GENERATION_CONFIG,
    TEMPLATE,
    TEMPLATES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    Source,
    byte_tokenizer_files,
    token_ids,
    tokenizer_files,
    with_config,
)
from hyper_parallel.models.huggingface.tokenizer import (
    Files,
    Resolved,
    files_giving,
    parse,
    resolve_source,
    settings_of,
)
from hyper_parallel.paths import local_path
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.wire import Json

_OTHER_VOCABULARY = re.compile(r".*(tiktoken.*|\.spm)|(tokenizer|sentencepiece).*\.model.*|tokenization_.*\.py")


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
        self.named_templates: dict[str, str] = {}  # beside the default one, such as tool_use
        self.added: list[str] = []  # the tokens that are matched before all others

    def encode(self, texts: Sequence[str]) -> list[Array]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def locate(self, texts: Sequence[str]) -> list[tuple[Array, Array]]:
        """For each text, its ids, and the range of characters that each stands for, as [tokens, 2]."""
        starts = [(ids, np.cumsum(ids >> 6 != 2) - 1) for ids in self.encode(texts)]  # 0b10... continues a character
        return [(ids, np.stack([start, start + 1], 1)) for ids, start in starts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def files(self, config: Json) -> dict[str, bytes]:
        """What an exported model with that config.json needs of it."""
        files = byte_tokenizer_files()
        return files_giving(Resolved(files[TOKENIZER].decode(), {}), files, config)

    def token_ids(self) -> Json:
        """The keys of config.json that depend on it."""
        return token_ids(None)


class _Pretrained(Tokenizer):
    """`source` is the folder or hub model of `files`, unless tokenizer.json was named by itself."""

    def __init__(self, files: dict[str, bytes], source: Source | None, origin: str, as_written: bool) -> None:
        super().__init__()
        self.origin, self._source, self._files = origin, source, files
        self._resolved = _as_written(files) if as_written or source is None else _as_transformers(source, files)
        self._inner, self.special = parse(self._resolved.content, origin), self._resolved.special
        self._inner.encode_special_tokens = self._resolved.splits_special
        self.size = max(self._inner.get_vocab().values(), default=0) + 1
        added = self._inner.get_added_tokens_decoder()
        self.added = [token.content for token in added.values()]
        self._greedy = [] if as_written else [id_ for id_, token in added.items() if token.lstrip or token.rstrip]
        probe = self._inner.encode("a")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.start, appended = (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else ([], [])
        ends = [self._inner.token_to_id(self.special.get("eos_token", ""))]
        for name in (CONFIG, GENERATION_CONFIG) if source else ():
            given = ((source and source.json(name)) or {}).get("eos_token_id")
            ends += given if isinstance(given, list) else [given]
        known = [end for end in ends if isinstance(end, int) and 0 <= end < self.size]
        known = known if known or as_written else appended[-1:]
        self.end, self.stops = known[:1] or self.encode(["\n"])[0].tolist(), set(known)
        self.named_templates = _templates(files, as_written)
        self.chat_template = self.named_templates.pop("default", None)
        self.digest = hashlib.sha256(json.dumps([self._resolved, self.named_templates]).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[Array]:
        return [np.array(each.ids, np.int64) for each in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def locate(self, texts: Sequence[str]) -> list[tuple[Array, Array]]:
        found = self._inner.encode_batch(texts, add_special_tokens=False)
        located = [(np.array(each.ids, np.int64), np.array(each.offsets).reshape(-1, 2)) for each in found]
        for text, (ids, ranges) in zip(texts, located) if self._greedy else ():
            # A header that swallows the white space after it must not count as part of the answer.
            for index in np.flatnonzero(np.isin(ids, self._greedy)):
                start, stop = ranges[index]
                if token := text[start:stop].strip():
                    ranges[index] = (first := text.index(token, start)), first + len(token)
        return located

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def files(self, config: Json) -> dict[str, bytes]:
        return files_giving(self._resolved, self._files if self._source else with_config(self._files), config)

    def token_ids(self) -> Json:
        ids = token_ids(self._source)
        for key in ids:
            if ids[key] is None and (token := self.special.get(key.removesuffix("_id"))):
                ids[key] = self._inner.token_to_id(token)
        return ids


def load_tokenizer(name: str | None, what: str, *, as_written: bool = False) -> Tokenizer:
    """`name` is a tokenizer.json, its folder or a hub name. `what` names it in errors.

    Its ids are AutoTokenizer's. With `as_written` they are tokenizer.json's, as in runs from before `data.packing`.
    """
    if name is None:
        return Tokenizer()
    with as_usage_error(f"{what}: "):
        path = local_path(name, "The tokenizer")
        if path.is_file() and path.name != TOKENIZER:
            return _Pretrained({TOKENIZER: path.read_bytes()}, None, str(path.absolute()), as_written)
        if path.suffix == ".json" and not path.is_file():
            raise FileNotFoundError(f"'{name}' does not exist. Paths are relative to {Path.cwd()}.")
        source = Source(path.parent if path.is_file() else name)
        if not (files := tokenizer_files(source)) or (as_written and TOKENIZER not in files):
            raise FileNotFoundError(f"Found no {TOKENIZER} in '{name}', nor a vocabulary in an older format.")
        return _Pretrained(files, source, str(source.folder or source.name), as_written)


def tokenizer_of(model: ModelConfig, *, as_written: bool = False) -> Tokenizer:
    """The one named, else the one that comes with the weights, else bytes."""
    if model.tokenizer_path is None and model.weights_path is not None:
        with as_usage_error("model.weights_path: "):
            source = Source(model.weights_path)
            has_one = any(map(source.file, VOCABULARIES[:3] if as_written else VOCABULARIES))
            if not (has_one or as_written):  # a run that began on bytes goes on with them
                _refuse_unreadable(source)
        if has_one:
            return load_tokenizer(model.weights_path, "model.weights_path", as_written=as_written)
    return load_tokenizer(model.tokenizer_path, "model.tokenizer_path", as_written=as_written)


def _refuse_unreadable(source: Source) -> None:
    """Bytes in place of the model's own tokens would train it on nonsense."""
    files = [path.name for path in sorted(source.folder.iterdir()) if path.is_file()] if source.folder else []
    signs = [name for name in files if _OTHER_VOCABULARY.fullmatch(name)]
    if signs := signs + [TOKENIZER_CONFIG] * bool(source.file(TOKENIZER_CONFIG)):
        raise ValueError(
            f"'{source.name}' has a tokenizer ({', '.join(signs)}) that cannot be read: it has none of "
            f"{', '.join(VOCABULARIES)}, and code that comes with a model is never run. Convert it to a {TOKENIZER}, "
            "and name that in model.tokenizer_path or --tokenizer. If the data is token ids, or bytes are meant, use "
            "a copy of the folder without those files."
        )


def _as_transformers(source: Source, files: Files) -> Resolved:
    try:
        return resolve_source(source, files)
    except ValueError as error:
        if TOKENIZER not in files:
            raise
        parse((written := _as_written(files)).content, source.file(TOKENIZER))
        warnings.warn(
            f"The {TOKENIZER} of {source.name} is applied as it is written, without tokens that only other files "
            f"declare: {error}",
            stacklevel=2,
        )
        return written


def _as_written(files: Files) -> Resolved:
    tokens = {name: token.get("content") if isinstance(token, dict) else token for name, token in _all(files).items()}
    special = {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}
    return Resolved(files[TOKENIZER].decode("utf-8-sig", errors="replace"), special)


def _all(files: Files) -> Json:
    return {**settings_of(files, "special_tokens_map.json"), **settings_of(files)}


def _templates(files: Files, as_written: bool) -> dict[str, str]:
    """By name. As in transformers, any in files of their own replace all in the config."""
    names = {file: Path(file).stem for file in files if file.startswith(f"{TEMPLATES}/") and not as_written}
    names = {TEMPLATE: "default", **names}
    if found := {name: files[file].decode() for file, name in names.items() if file in files}:
        return {name: text.replace("\r\n", "\n").replace("\r", "\n") for name, text in found.items()}
    given = _all(files).get("chat_template")
    if isinstance(given, list):
        given = {each.get("name"): each.get("template") for each in reversed(given) if isinstance(each, dict)}
    given = given if isinstance(given, dict) else {"default": given}
    return {name: text for name, text in given.items() if isinstance(name, str) and isinstance(text, str)}
