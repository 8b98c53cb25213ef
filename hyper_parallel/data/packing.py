"""Makes samples of a stream's tokens: cut from all of them in a row, or filled with whole documents.

A resumed run finds its place by counting samples, so what this module gives for some tokens must never change.
"""

from __future__ import annotations

import bisect
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from hyper_parallel.data.cache import Append, Cache, blocks_of
from hyper_parallel.data.samples import Concatenated, Packed
from hyper_parallel.data.streams import Stream
from hyper_parallel.transport.wire import Json

_WINDOW = 1 << 15  # documents that are packed among themselves, so that memory does not grow with the corpus
_PAIRS_TRIED = 16
Span = tuple[int, int, int]  # its start, its stop and its labels


def concatenated(stream: Stream, part: range, length: int, cache: Cache) -> Concatenated:
    tokens = stream.tokens[part.start : part.stop]

    def count(append: Append) -> Json:
        for block in blocks_of(tokens[1:], length * max(1, (1 << 18) // length)):
            append("labelled", np.add.reduceat(block >= 0, np.arange(0, len(block), length), dtype=np.int32))
        return {}

    if not stream.has_prompts:
        return Concatenated(tokens, length, None)
    entry = cache.entry([stream.fingerprint, part.start, part.stop, length], count)
    return Concatenated(tokens, length, entry.arrays["labelled"])


def packed(
    stream: Stream, part: range, length: int, *, alone: bool, cuts: bool, cache: Cache
) -> tuple[Packed | None, Counter[str]]:
    """Also the documents that were "cut", "dropped" or had "nothing" to learn, their "labels" lost and "longest"."""

    def fill(append: Append) -> Json:
        losses, done = Counter[str](), 0
        spans = _spans(stream, part, length, cuts, losses)
        while window := list(itertools.islice(spans, _WINDOW)):
            rows = np.array(window, "<i8")
            sizes = rows[:, 1] - rows[:, 0] - 1
            samples = [[index] for index in range(len(rows))] if alone else pack(sizes.tolist(), length)
            order, stops = np.concatenate(samples), np.cumsum(list(map(len, samples)))
            tallies = np.stack([rows[:, 2], sizes, sizes * (sizes + 1) // 2], 1)[order]
            append("spans", rows[order, :2])
            append("table", np.column_stack([done + stops, np.add.reduceat(tallies, np.append(0, stops[:-1]))]))
            done += len(rows)
        return dict(losses)

    identity = [stream.fingerprint, part.start, part.stop, length, alone, cuts]
    arrays, facts = cache.entry(identity, fill)
    return Packed(stream.tokens, length, arrays["spans"], arrays["table"]) if arrays else None, Counter(facts)


def pack(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """The indices of the sizes in each sample.

    A sample takes documents at random while there is much room, and then the one or two that fill it best. Taking the
    longest first would leave only middling ones for the end, and on narrow lengths pads several times as much.
    """
    indices = sorted(range(len(sizes)), key=sizes.__getitem__)
    left, draw, samples = [sizes[index] for index in indices], random.Random(0).random, []
    while left:
        sample, room = [], capacity
        while fitting := bisect.bisect_right(left, room):
            if 2 * left[-1] > room == capacity:  # no two of these share a sample, so they cannot wait
                taken = [len(left) - 1]
            elif room > max(left[-1], 2 * left[len(left) // 2] + left[len(left) * 3 // 4] // 2):
                taken = [int(draw() * fitting)]
            else:
                firsts = bisect.bisect_right(left, room - left[0])
                tried = (int(draw() * firsts) for _ in range(_PAIRS_TRIED if firsts else 0))
                taken = max(
                    [[fitting - 1], *map(partial(_pair, left, room), tried)], key=lambda at: sum(left[i] for i in at)
                )
            for place in sorted(taken, reverse=True):
                room -= left.pop(place)
                sample.append(indices.pop(place))
        samples.append(sample)
    return samples


def _pair(sizes: list[int], room: int, first: int) -> list[int]:
    """With the longest other of these ascending sizes that still fits, if there is one."""
    second = bisect.bisect_right(sizes, room - sizes[first]) - 1
    second -= second == first
    return [first, second] if second >= 0 else [first]


def split_for_evaluation(stream: Stream, ratio: float, *, keeps_chats: bool) -> tuple[range, range] | None:
    """The tokens to train on, and about this share of them from the end. None if either would be empty."""
    total, documents = len(stream.tokens), stream.documents
    cut = total - max(1, round(ratio * total))
    index = bisect.bisect_right(documents[:, 0], cut)
    start, (stop, labels) = int(documents[index - 1, 0]) if index else 0, documents[index].tolist()
    if keeps_chats and labels < stop - start - 1:
        cut = start if start and (2 * cut < start + stop or stop == total) else stop
        return (range(cut), range(cut, total)) if cut < total else None
    return (range(cut), range(cut - 1, total)) if cut >= 2 else None


def _spans(stream: Stream, part: range, length: int, cuts: bool, losses: Counter[str]) -> Iterator[Span]:
    """A text that is too long goes on in further spans. A chat cannot, for its answers would lose their question."""
    stop = 0
    for block in blocks_of(stream.documents, 1 << 12):
        for end, labels in block.tolist():
            start, stop = stop, end
            if labels and labels == stop - start - 1:
                last = min(stop, part.stop) - 1
                for first in range(max(start, part.start), last, length):
                    yield first, min(first + length, last) + 1, min(length, last - first)
            elif start not in part or stop > part.stop:
                continue
            elif not labels:
                losses["nothing"] += 1
            elif stop - start - 1 <= length:
                yield start, stop, labels
            else:
                kept = int(np.count_nonzero(stream.tokens[start + 1 : start + length + 1] >= 0)) if cuts else 0
                losses.update({"cut" if kept else "dropped": 1, "labels": labels - kept})
                losses["longest"] = max(losses["longest"], stop - start - 1)
                if kept:
                    yield start, start + length + 1, kept
