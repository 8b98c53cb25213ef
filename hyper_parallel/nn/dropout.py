"""Dropout with no hidden state, so that it is the same under recompute, on any backend and in any layout."""

from __future__ import annotations

import functools

import numpy as np

from hyper_parallel.nn.layer import Init, Layer
from hyper_parallel.platform import Tensor, autograd, memory, ops
from hyper_parallel.transport.arrays import Array

_RANGE = 1 << 24  # of a key; the product of two is exact in any kernel, even one that goes through float64
_PRIME = _RANGE - 3
_MASKS, _RUN = 10_000, 32


def dropout_keys(step: int, samples: Array, length: int) -> Array:
    """An int64 key for each token, [len(samples), length], from the step and each sample's place in the batch."""
    rows = [np.random.default_rng([step, int(sample)]).integers(_RANGE, size=length) for sample in samples]
    return np.array(rows, np.int64).reshape(len(samples), length)


class Dropout(Layer):
    """Zeroes elements by a hash of the layer's seed and name, the token's key and the feature's index.

    Without keys it does nothing, which is evaluation. Whoever cuts the tokens among ranks cuts their keys alike.
    """

    def __init__(self, p: float, *, init: Init | None = None) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise ValueError(f"A dropout probability must be at least 0 and under 1, not {p}.")
        self.p, self.init = p, init or Init.unnamed()

    def forward(self, input: Tensor, keys: Tensor | None = None) -> Tensor:
        if keys is None or not self.p:
            return input
        kept = _hashes(input, keys, self.init, input.shape[-1]) >= round(self.p * _PRIME)
        return ops.where(kept, input * (1 / (1 - self.p)), 0)


def thinned(input: Tensor, keys: Tensor, p: float, init: Init) -> Tensor:
    """Dropout without its scaling, and cheaper: one hash picks a ready mask for a whole run of features."""
    *tokens, width = input.shape
    runs = -(-width // _RUN)
    rows = (_hashes(input, keys, init, runs) % _MASKS).reshape((-1,))
    masks = ops.index_select(autograd.untraced(_masks, p, memory.device_of(input)), 0, rows)
    dropped = ops.equal(ops.narrow(masks.reshape((*tokens, runs * _RUN)), len(tokens), 0, width), 0)
    return ops.where(~dropped, input, 0)


@functools.lru_cache(maxsize=16)
def _masks(p: float, device: str) -> Tensor:
    """Each feature is dropped by the same share of them."""
    ranks = np.random.default_rng(0).random((_MASKS, _RUN)).argsort(0)
    return memory.from_numpy((ranks >= round(p * _MASKS)).astype(np.float32), device)


def _hashes(input: Tensor, keys: Tensor, init: Init, count: int) -> Tensor:
    """So many for each token."""
    if tuple(keys.shape) != tuple(input.shape[:-1]):
        raise ValueError(
            f"Dropout '{init.name}' needs one key a token, but got keys of shape {tuple(keys.shape)} for an "
            f"input of shape {tuple(input.shape)}. Cut the keys as the tokens were cut."
        )
    # Untraced, since only the first forward uploads them, and a recompute must see the same ops.
    factor, offset = autograd.untraced(_salts, init, count, memory.device_of(input))
    mixed = (keys.reshape((*keys.shape, 1)) * factor + offset) % _PRIME
    hashes: Tensor = (mixed * mixed + offset) % _PRIME
    return hashes


@functools.lru_cache(maxsize=4096)  # not on the layer, which is copied and pickled
def _salts(init: Init, width: int, device: str) -> tuple[Tensor, ...]:
    return tuple(memory.from_numpy(salt, device) for salt in init.generator().integers(1, _PRIME, (2, width)))
