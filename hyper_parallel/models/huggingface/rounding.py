"""Measures how much of a fine-tuning a narrower dtype would undo."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.models.huggingface.expert_files import Readable
from hyper_parallel.models.huggingface.hub_layout import HubLayout, as_stored, dtype_of, key_among, reader_of
from hyper_parallel.transport.arrays import DTYPES, FLOAT_DTYPES

_BAND = 1 << 20


def share_lost(checkpoint: Checkpoint, start: Mapping[str, Readable], dtype: str, layout: HubLayout | None) -> float:
    """Of the distance that all weights have moved from `start`. A weight loses its rounding error, up to its move."""
    moved = lost = 0.0
    names = checkpoint.shapes.keys() - checkpoint.manifest.aliases.keys()
    for key, view in as_stored(checkpoint, names, layout).items():
        if (stored := key_among(key, start)) is None or dtype_of(checkpoint, view) not in FLOAT_DTYPES:
            continue
        whole = Box.whole(view.shape)
        for band in bands(whole, _BAND) if start[stored].tensors[stored].shape == whole.shape else ():
            before, after = np.empty(band.shape, np.float32), np.empty(band.shape, np.float32)
            start[stored].read(stored, band, before)
            view.read(reader_of(checkpoint), band, after)
            move, error = np.abs(after - before), np.abs(after.astype(DTYPES[dtype]).astype(np.float32) - after)
            moved += float(move.sum(dtype=np.float64))
            lost += float(np.minimum(move, error).sum(dtype=np.float64))
    return lost / moved if moved else 0.0
