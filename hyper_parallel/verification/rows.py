"""Finds a rank's part of a module's output in the reference, without being told how the plan has cut it.

Batch, sequence, heads, micro-batches and experts' tokens only choose and reorder rows. So each row is compared with the
row of the reference that it is nearest to, or with a run of that row where the features are split.
"""

from __future__ import annotations

import numpy as np

from hyper_parallel.dtensor.moves import filled_ranges
from hyper_parallel.transport.arrays import Array


def counterpart(rows: Array, reference: Array, ranks: int, *, any_scale: bool = False) -> Array | None:
    """The nearest values in the reference, or None if rows of this width cannot be a part of it."""
    width, whole = rows.shape[1], reference.shape[1]
    runs = [run for parts in range(1, ranks + 1) for run in filled_ranges(whole, parts) if len(run) == width]
    own, best, least = _tamed(rows), None, np.inf
    for start in sorted({run.start for run in runs}):
        columns = reference[:, start : start + width]
        ours, theirs = (_unit(own), _unit(_tamed(columns))) if any_scale else (own, _tamed(columns))
        nearest = ((theirs**2).sum(1) - 2 * ours @ theirs.T).argmin(1)
        if (distance := float(np.linalg.norm(ours - theirs[nearest]))) < least:
            best, least = columns[nearest], distance
    return best


def _tamed(rows: Array) -> Array:
    """Infinities, as in masked scores, would drown every other value."""
    return np.where(np.abs(rows) < 1e30, rows, 0).astype(np.float64)


def _unit(rows: Array) -> Array:
    scaled: Array = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    return scaled
