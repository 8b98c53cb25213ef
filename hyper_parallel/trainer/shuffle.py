"""A seeded order of any number of samples, which takes no memory."""

from __future__ import annotations

import hashlib

_ROUNDS = 6


def sample_at(position: int, count: int, seed: int) -> int:
    """Each pass over the samples is a new shuffle: a Feistel network, applied until it lands among them."""
    epoch, index = divmod(position, count)
    bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for number in range(_ROUNDS):
            digest = hashlib.blake2s(b"%d %d %d %d" % (seed, epoch, number, right), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(digest, "little")) & mask
        if (index := left << bits | right) < count:
            return index
