"""Random ops inside a split region draw from a stream for each rank. Everywhere else the ranks share one.

All seeds follow from the generators' state, so whatever restores that state for a recompute also repeats the draws.
"""

from __future__ import annotations

import contextlib
import hashlib
import threading
from collections import OrderedDict

from hyper_parallel.platform import autograd, get_platform
from hyper_parallel.platform.common.replay import remembered

FORKS = "_hyper_parallel_forks"  # on the ends of such a region: the values of `training` at which a fork follows
_MOST_KEPT = 1 << 16

# By the state at a region's end, the seed that the ranks went on from: a recompute may start inside the region.
_rejoined: OrderedDict[int, int] = OrderedDict()


class _Fork(threading.local):
    def __init__(self) -> None:
        self.seed: int | None = None  # the shared one, for afterwards
        self.stream = contextlib.ExitStack()


_fork = _Fork()


def fork(index: int) -> None:
    if autograd.backward_id() is None:
        _fork.seed = _digest()
    else:  # a recompute may also end inside it
        autograd.after_backward(_fork.stream.close)
    _fork.stream.enter_context(get_platform().device.seeded_draws(_digest(index + 1)))


def rejoin() -> None:
    """Go back to the shared stream, if this rank has left it."""
    seed = remembered(_shared_seed)
    _fork.seed = None
    _resume(seed)


def abandon() -> None:
    """After an error inside a region."""
    seed, _fork.seed = _fork.seed, None
    _resume(seed)


def _resume(seed: int | None) -> None:
    _fork.stream.close()
    if seed is not None:
        with get_platform().device.seeded_draws(seed):
            pass


def _shared_seed() -> int | None:
    if autograd.backward_id() is not None:
        return _rejoined.get(_digest())
    if _fork.seed is not None:
        _rejoined[_digest()] = _fork.seed
        if len(_rejoined) > _MOST_KEPT:
            _rejoined.popitem(last=False)
    return _fork.seed


def _digest(salt: int = 0) -> int:
    state = b"".join(get_platform().device.rng_state().values())
    return int.from_bytes(hashlib.blake2b(state, digest_size=7, salt=str(salt).encode()).digest(), "little")
