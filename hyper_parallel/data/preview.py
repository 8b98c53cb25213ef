"""Shows samples with their learned tokens, and how long the documents are."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
from rich.console import Console
from rich.text import Text

from hyper_parallel.data.cache import blocks_of
from hyper_parallel.data.corpus import Corpus
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.transport.arrays import Array

_MOST_DOCUMENTS, _MOST_CHARACTERS, _BAR = 2, 400, 40
_MARKS = "[[", "]]"  # where there is no colour
# Text from a file must not steer the terminal.
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def print_samples(corpus: Corpus, count: int, seed: int, is_full: bool) -> None:
    """The first that a run with this seed takes."""
    console, samples = Console(soft_wrap=True), corpus.training
    has_colour = console.color_system is not None and not console.no_color

    def shown(text: str, is_learned: bool) -> Text:
        if len(text) > _MOST_CHARACTERS and not is_full:
            keep = _MOST_CHARACTERS // 2
            text = f"{text[:keep]} ... {len(text) - 2 * keep:,} more characters ... {text[-keep:]}"
        text = text.translate(_ESCAPES)
        return Text(text) if not is_learned else Text(text, "black on green") if has_colour else Text(text.join(_MARKS))

    if count:
        console.print(Text.assemble("Learned tokens look like ", shown("this", True), "."))
    for number, index in enumerate(samples.chosen(np.arange(min(count, len(samples))), seed).tolist(), 1):
        runs = samples.runs(index)
        for place, run in enumerate(runs[: None if is_full else _MOST_DOCUMENTS], 1):
            which = f", document {place} of {len(runs)}" * (len(runs) > 1)
            title = f"--- Sample {number}{which}: {len(run):,} tokens, {np.count_nonzero(run[1:] >= 0):,} learned"
            console.print(Text(f"\n{title}", "bold"))
            console.print(Text.assemble(*itertools.starmap(shown, _stretches(run, corpus.tokenizer))))


def print_lengths(corpus: Corpus) -> None:
    """A document fits if all but its last token do, since that is only a label."""
    limit = corpus.training.length + 1
    edges = np.unique([0, *(-(-limit * eighths // 8) for eighths in (*range(1, 9), 12, 16, 32, 64))])
    counts, longest = np.zeros(len(edges), np.int64), 0
    for stream in (stream for part in corpus.training_parts for stream in part.source.streams.values()):
        end = 0
        for rows in blocks_of(stream.documents, 1 << 16):
            lengths, end = np.diff(rows[:, 0], prepend=end), int(rows[-1, 0])
            counts += np.bincount(np.searchsorted(edges[1:], lengths), minlength=len(edges))
            longest = max(longest, int(lengths.max()))
    print(f"\nDocuments by their tokens (the longest has {longest:,}):")
    for low, high, count in zip(edges.tolist(), [*edges[1:].tolist(), longest], counts.tolist()):
        if low < max(limit, longest):
            bar = "#" * -(-_BAR * count // int(counts.max()))
            print(f"{f'{low + 1:,} to {high:,}':>22} {count:>11,} {count / counts.sum():6.1%} {bar}".rstrip())
        if high == limit > low:
            print(f"{'':>6}--- data.max_seq_len {limit - 1:,} holds the documents above this line ---")


def _stretches(run: Array, tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
    """The text of each stretch that is learned or not. Nothing predicts the first token."""
    ids, is_learned = np.maximum(run, ~run).tolist(), np.append(False, run[1:] >= 0)
    edges = [0, *(np.flatnonzero(np.diff(is_learned)) + 1).tolist(), len(ids)]
    for start, stop in itertools.pairwise(edges):
        if max(ids) >= tokenizer.size:  # rows of ids, and no tokenizer for them
            text = " ".join(map(str, ids[start:stop])) + " "
        else:  # a token's text depends on those before it
            first = max(0, start - 4)
            text = tokenizer.decode(ids[first:stop])[len(tokenizer.decode(ids[first:start]).rstrip("\ufffd")) :]
        yield text, bool(is_learned[start])
