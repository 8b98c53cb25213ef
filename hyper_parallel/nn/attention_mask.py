"""Which keys a query sees, as rules, and those rules applied to any runs of positions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hyper_parallel.platform import Tensor, memory, ops
from hyper_parallel.platform.api import Shape
from hyper_parallel.platform.common.collectives import ranges_of
from hyper_parallel.transport.arrays import Array

Runs = Sequence[range]


@dataclass(frozen=True, eq=False)
class AttentionMask:
    """Which keys a query sees, as rules. Unlike a dense mask, they can follow a sequence that is cut among ranks."""

    causal: bool = True
    window: int | None = None  # only keys fewer than this many positions away
    document_ids: Tensor | None = None  # [batch, seq]: only keys of the query's own document
    padding: Tensor | None = None  # [batch, seq], boolean: True for a token that nobody sees
    # Packed documents as the host knows them, which needs no dense mask: for each row, their lengths in the whole
    # sequence. Any tokens after them are one more.
    document_lengths: Sequence[Sequence[int]] | None = None
    unrouted: Array | None = None  # [batch, seq], numpy: True for a token that visits no expert. Attention ignores it

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError(f"An attention window must hold at least 1 position, not {self.window}.")
        if self.document_lengths is not None and has_tensors(self):
            raise ValueError("document_lengths takes the place of document_ids and padding. Give one kind only.")

    def dense(self, length: int, device: str) -> Tensor | None:
        """All rules but `causal`, as a boolean tensor that is True where a query may look. None if there are none."""
        return visible(replace(self, causal=False), length, [range(length)], [range(length)], device)


def has_window(mask: AttentionMask, length: int) -> bool:
    return mask.window is not None and mask.window < length


def has_tensors(mask: AttentionMask) -> bool:
    return mask.document_ids is not None or mask.padding is not None


def documents_of(mask: AttentionMask, length: int, batch: int | None = None) -> list[Runs]:
    """For each row, the positions of each of its `document_lengths`."""
    rows = mask.document_lengths or ()
    if batch not in (None, len(rows)) or any(sum(row) > length or min(row, default=1) < 1 for row in rows):
        raise ValueError(
            f"document_lengths needs a list for each of the {batch or len(rows)} rows, of lengths over 0 that add up "
            f"to {length} at most, not {rows!s:.100}."
        )
    return [[run for run in ranges_of([*row, length - sum(row)]) if run] for row in rows]


def visible(mask: AttentionMask, length: int, queries: Runs, keys: Runs, device: str) -> Tensor | None:
    """[batch or 1, 1, queries or 1, keys], True where a query may look; None if all may. The runs are positions."""

    def positions(runs: Runs, shape: Shape, shift: int = 0) -> Tensor:
        return joined_along([memory.arange(run.start + shift, run.stop + shift, device) for run in runs], 0).reshape(
            shape
        )

    if mask.document_lengths is not None:
        ids = np.array([np.repeat(np.arange(len(row)), list(map(len, row))) for row in documents_of(mask, length)])
        mask = replace(mask, document_ids=memory.from_numpy(ids, device), document_lengths=None)
    rules = [] if (rule := visible_by_tensors(mask, length, queries, keys)) is None else [rule]
    window = mask.window if has_window(mask, length) else None
    if mask.causal or window:
        columns, down = positions(keys, (1, 1, 1, -1)), (1, 1, -1, 1)
        rules.append(columns <= positions(queries, down, window - 1 if window and not mask.causal else 0))
        rules += [columns > positions(queries, down, -window)] if window else []
    return functools.reduce(operator.and_, rules) if rules else None


def visible_by_tensors(mask: AttentionMask, length: int, queries: Runs, keys: Runs) -> Tensor | None:
    """The rules of documents and padding alone."""

    def part(tensor: Tensor, runs: Runs) -> Tensor:
        rows = tensor.reshape((-1, 1, 1, length))
        return joined_along(
            [rows if len(run) == length else ops.narrow(rows, 3, run.start, len(run)) for run in runs], 3
        )

    rules = []
    if (ids := mask.document_ids) is not None:
        own = part(ids, queries)
        rules.append(ops.equal(own.reshape((own.shape[0], 1, -1, 1)), part(ids, keys)))
    if mask.padding is not None:
        rules.append(~part(mask.padding, keys))
    return functools.reduce(operator.and_, rules) if rules else None


def joined_along(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else ops.cat(parts, dim)
