"""Cuts the meeting of some queries and some keys into blocks that a kernel takes, and leaves out what is hidden."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hyper_parallel.nn.attention_mask import (
    AttentionMask,
    Runs,
    documents_of,
    has_tensors,
    has_window,
    visible,
    visible_by_tensors,
)
from hyper_parallel.platform import Tensor
from hyper_parallel.platform.api.ops_attention import OPEN, AttentionKernel, Band
from hyper_parallel.platform.common.collectives import ranges_of

# Tokens along each side of a block whose mask or scores must exist. An accelerator needs large ones to be kept busy.
TILE, FUSED_DEVICE_TILE = 512, 4096


class Meeting(NamedTuple):
    queries: Runs  # positions in the sequence
    keys: Runs
    rows: range  # where those lie in their tensors
    columns: range
    band: Band | None  # None for several runs at once, which need a mask for the rules of position too
    sample: int | None = None  # its row of the batch, if the rows hold different documents


class Plan:
    """For the queries at these runs of positions, in a sequence of this length."""

    def __init__(self, mask: AttentionMask, length: int, queries: Runs, kernel: AttentionKernel, device: str) -> None:
        self._mask, self._length, self._queries, self._kernel, self._device = mask, length, queries, kernel, device
        self._tile = TILE if device == "cpu" or kernel == "composed" else FUSED_DEVICE_TILE
        window = min(mask.window or length, length)
        self._low, self._high = 1 - window, 0 if mask.causal else window - 1  # a key's position minus the query's
        self._is_tiled = has_tensors(mask) or kernel == "composed" or (kernel == "causal" and has_window(mask, length))

    @property
    def beats_a_dense_mask(self) -> bool:
        """Whether blocks are better than one call that gets all the rules as a tensor."""
        if self._mask.document_lengths is not None:
            return True
        is_large = sum(map(len, self._queries)) * self._length > self._tile**2
        return self._kernel != "composed" and (is_large or (self._kernel == "banded" and not self._is_tiled))

    def meetings(self, keys: Runs) -> list[Meeting]:
        if self._mask.document_lengths is not None:
            return [
                meeting
                for sample, documents in enumerate(documents_of(self._mask, self._length))
                for document in documents
                for meeting in self._within(document, keys, sample)
            ]
        meetings = self._within(range(self._length), keys, None)
        rows, columns = (range(sum(map(len, runs))) for runs in (self._queries, keys))
        if self._kernel == "composed" and len(meetings) > 1 and len(rows) * len(columns) <= (self._tile // 4) ** 2:
            return [Meeting(self._queries, keys, rows, columns, None)]  # more ops would cost more than hidden scores
        return meetings

    def rules(self, meeting: Meeting) -> tuple[Tensor | None, Band]:
        """The mask and the band of a block."""
        if meeting.band is None:
            return visible(self._mask, self._length, meeting.queries, meeting.keys, self._device), OPEN
        return visible_by_tensors(self._mask, self._length, meeting.queries, meeting.keys), meeting.band

    def _within(self, document: range, keys: Runs, sample: int | None) -> list[Meeting]:
        return [
            Meeting([own], [theirs], _moved(own, down), _moved(theirs, across), self._band(own, theirs), sample)
            for key_run, across in self._parts(keys, document)
            for query_run, down in self._parts(self._queries, document)
            for own, theirs in self._blocks(query_run, key_run)
        ]

    def _parts(self, runs: Runs, document: range) -> Iterator[tuple[range, int]]:
        """Runs or tiles in a document, each with what leads from its positions to its places in the tensor."""
        step = self._tile if self._is_tiled else self._length
        for run, slot in zip(runs, ranges_of(list(map(len, runs)))):
            part = range(max(run.start, document.start), min(run.stop, document.stop))
            yield from ((part[start : start + step], slot.start - run.start) for start in range(0, len(part), step))

    def _blocks(self, queries: range, keys: range) -> list[tuple[range, range]]:
        own, theirs = self._trimmed(queries, keys)
        if not (own and theirs):
            return []
        if self._is_tiled:
            return [(queries, keys)]
        if self._kernel == "causal":  # the keys that all see, and a triangle
            shared = own.start - theirs.start if self._mask.causal else 0
            blocks = [(own, theirs[:shared]), (own, theirs[shared:])] if shared > 0 else [(own, theirs)]
        elif len(own) > len(theirs):  # set the queries at each edge of the band apart, so that they are the fewer
            first = max(theirs[-1] - self._high - own.start, 0)
            last = max(theirs.start - self._low + 1 - own.start, first)
            blocks = [(own[:first], theirs), (own[first:last], theirs), (own[last:], theirs)]
        else:
            blocks = [(own, theirs)]
        return [self._trimmed(*block) for block in blocks if all(block)]

    def _trimmed(self, queries: range, keys: range) -> tuple[range, range]:
        """Without the queries that see none of these keys, and the keys that none of these queries sees."""
        return (
            range(max(queries.start, keys.start - self._high), min(queries.stop, keys.stop - self._low)),
            range(max(keys.start, queries.start + self._low), min(keys.stop, queries.stop + self._high)),
        )

    def _band(self, queries: range, keys: range) -> Band:
        low, high = (bound + queries.start - keys.start for bound in (self._low, self._high))
        return Band(low if low > 1 - len(queries) else None, high if high < len(keys) - 1 else None)


def _moved(run: range, shift: int) -> range:
    return range(run.start + shift, run.stop + shift)
