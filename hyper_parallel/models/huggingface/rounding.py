"""Measures how much of a fine-tuning a narrower dtype would undo."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.checkpoint.manifest import model_key
from hyper_parallel.models.huggingface.mixtral import Readable
from hyper_parallel.transport.arrays import DTYPES, FLOAT_DTYPES

_BAND = 1 << 20


def share_lost(checkpoint: Checkpoint, start: Mapping[str, Readable], dtype: str) -> float:
    """Of the distance that all weights have moved from `start`. A weight loses its rounding error, up to its move."""
    moved = lost = 0.0
    for name in checkpoint.shapes.keys() - checkpoint.manifest.aliases.keys():
        key = model_key(name)
        # A file saved from a model without its head lacks the first part of each name.
        stored = next((each for each in (name, name.partition(".")[2]) if each in start), None)
        if stored is None or checkpoint.dtype(key) not in FLOAT_DTYPES:
            continue
        whole = Box.whole(checkpoint.shape(key))
        for band in bands(whole, _BAND) if start[stored].tensors[stored].shape == whole.shape else ():
            before, after = np.empty(band.shape, np.float32), np.empty(band.shape, np.float32)
            start[stored].read(stored, band, before)
            checkpoint.read(key, band, after, part_of=whole)
            move, error = np.abs(after - before), np.abs(after.astype(DTYPES[dtype]).astype(np.float32) - after)
            moved += float(move.sum(dtype=np.float64))
            lost += float(np.minimum(move, error).sum(dtype=np.float64))
    return lost / moved if moved else 0.0
