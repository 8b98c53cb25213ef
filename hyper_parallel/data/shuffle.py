"""The order of samples. It needs no table of them, and any place in it can be had at any time."""

from __future__ import annotations

import functools
import hashlib

import numpy as np

from hyper_parallel.transport.arrays import Array

_ROUNDS = 6


def shuffled(positions: Array, count: int, seed: int) -> Array:
    """The sample at each position. Each pass is a new shuffle: a Feistel network, applied until it lands in range."""
    epochs, indices = np.divmod(positions, count)
    bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    for epoch in np.unique(epochs).tolist():
        pending, keys = np.flatnonzero(epochs == epoch), _keys(seed, epoch, bits)
        while len(pending):
            left, right = indices[pending] >> bits, indices[pending] & mask
            for number, known in enumerate(keys):
                for value in set(right[known[right] == 0].tolist()):
                    digest = hashlib.blake2s(b"%d %d %d %d" % (seed, epoch, number, value), digest_size=8).digest()
                    known[value] = int.from_bytes(digest, "little") & mask | 1 << bits
                left, right = right, (left + known[right]) & mask
            indices[pending] = found = left << bits | right
            pending = pending[found >= count]
    return indices


def sample_at(position: int, count: int, seed: int) -> int:
    return int(shuffled(np.array([position]), count, seed)[0])


@functools.lru_cache(64)
def _keys(seed: int, epoch: int, bits: int) -> Array:
    """Each round's hashes, about the root of the samples in number. They are filled in as needed, and 0 until then."""
    return np.zeros((_ROUNDS, 1 << bits), np.int64)
