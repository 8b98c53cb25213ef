"""All of a run's data, as numbered samples."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple

from hyper_parallel.data.config import DataConfig, WeightedSource
from hyper_parallel.data.samples import Mixed, Samples, Together
from hyper_parallel.data.sources import Part, Source
from hyper_parallel.data.text import read_text
from hyper_parallel.data.tokenizer import Tokenizer, tokenizer_of
from hyper_parallel.data.version1 import ReleasedSource
from hyper_parallel.errors import UsageError
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.paths import local_path


class Corpus(NamedTuple):
    training: Samples
    held_out: Samples | None
    training_parts: list[Part]  # one for each source
    held_out_parts: list[Part]
    fingerprint: str  # of all that decides the training samples, but their length
    tokenizer: Tokenizer
    chat_template: str | None  # if the config names one
    version: Literal[1, 2]  # of the way that files become samples

    @property
    def turn_ends(self) -> list[int] | None:
        """The tokens that end an answer. None if there are no chats."""
        found = [part.source.entry.facts["turn_ends"] for part in self.training_parts]
        if all(ends is None for ends in found):
            return None
        return list(dict.fromkeys(token for ends in found for token in ends or ()))


def load_corpus(
    data: DataConfig, model: ModelConfig, *, may_pack: bool = True, began_with: DataConfig | None = None
) -> Corpus:
    """`began_with` is the settings of a run of version 1, whose files are then read as that version read them."""
    tokenizer, template = tokenizer_of(model, as_written=began_with is not None), None
    if data.chat_template_path is not None:
        key = "data.chat_template_path"
        template = read_text(local_path(data.chat_template_path, key), key, 1 << 20)
        template = template if began_with else _unwrapped(template, f"{key} '{data.chat_template_path}'")
    if began_with:
        data = data.model_copy(update={"packing": "concatenate"})
    mix = weighted_sources(data)
    kind = ReleasedSource if began_with else Source
    sources = training_sources(data, kind)
    readers = Counter(path for source in sources for path in _files([source]))
    if data.eval_ratio and (twice := [path for path, count in readers.items() if count > 1]):
        raise UsageError(
            f"'{min(twice)}' is in two sources of the mix, so one would train on what data.eval_ratio holds out of the "
            "other. Name it once, or use data.eval_path."
        )
    others = []
    if data.eval_path is not None:
        kind = kind if began_with and began_with.eval_path == data.eval_path else Source
        others = [kind(data.eval_path, "data.eval_path", data)]
        if both := _files(sources) & _files(others):
            raise UsageError(f"'{min(both)}' is in data.train_path too, so data.eval_path does not hold it out.")
    for source in (*sources, *others):
        source.tokenize(source.encoder_class(tokenizer, template or tokenizer.chat_template, model.vocab_size))
        if (largest := source.entry.facts["largest"]) >= model.vocab_size:
            raise UsageError(
                f"model.vocab_size is {model.vocab_size}, but the text has token {largest}. The tokenizer "
                f"({tokenizer.origin or 'UTF-8 bytes'}) has {tokenizer.size} ids."
            )
    training, rest = map(list, zip(*(source.parts(data.eval_ratio, may_pack=may_pack) for source in sources)))
    held_out = rest if data.eval_ratio else [source.parts(0, may_pack=may_pack)[0] for source in others]
    samples = [_learnable([part], f"{part.source.key} {part.source.paths!r}") for part in training]
    return Corpus(
        Mixed(samples, [each.weight for each in mix]) if len(mix) > 1 else samples[0],
        _learnable(held_out, "What is held out") if held_out else None,
        training,
        held_out,
        _fingerprint(training, mix, began_with is not None),
        tokenizer,
        template,
        1 if began_with else 2,
    )


def weighted_sources(data: DataConfig) -> list[WeightedSource]:
    paths = data.train_path
    return [each for each in paths if isinstance(each, WeightedSource)] if isinstance(paths, list) else []


def training_sources(data: DataConfig, kind: type[Source] = Source) -> list[Source]:
    key, paths = "data.train_path", data.train_path
    if mix := weighted_sources(data):
        return [kind(each.path, key, data) for each in mix]
    return [kind(list(map(str, paths)) if isinstance(paths, list) else paths, key, data)]


def _unwrapped(template: str, what: str) -> str:
    """transformers also keeps templates in chat_template.json and tokenizer_config.json."""
    try:
        content = json.loads(template)
    except (ValueError, RecursionError):
        return template
    inner = content.get("chat_template") if isinstance(content, dict) else content
    if not isinstance(inner, str):
        raise UsageError(f"{what} is JSON with no single 'chat_template' in it. Name a Jinja file.")
    return inner


def _files(sources: list[Source]) -> set[Path]:
    return {path.resolve() for source in sources for path in source.files}


def _learnable(parts: list[Part], what: str) -> Samples:
    found = [part.samples for part in parts if part.samples]
    if not any(samples.total().labelled for samples in found):
        length = parts[0].source.settings.max_seq_len
        if any(part.losses["dropped"] for part in parts):
            raise UsageError(
                f"{what} has no chat whose answer fits in {length} tokens. Raise data.max_seq_len: the longest chat "
                f"needs {max(part.losses['longest'] for part in parts)}."
            )
        raise UsageError(f"{what} is all prompts, which have no loss. Give or hold out more, with answers to learn.")
    return Together(found) if len(found) > 1 else found[0]


def _fingerprint(parts: list[Part], mix: list[WeightedSource], is_released: bool) -> str:
    tokens = [(stream.fingerprint, part) for part in parts for stream in part.source.streams.values()]
    if is_released:
        ((digest, part),) = tokens
        assert part.samples
        return f"{digest}:{part.samples.total().fed + 1}"
    settings = parts[0].source.settings
    decisive = [[digest for digest, _ in tokens], [each.weight for each in mix], settings.eval_ratio]
    decisive.append([part.samples and part.samples.is_packed for part in parts])
    return hashlib.sha256(json.dumps(decisive).encode()).hexdigest()
