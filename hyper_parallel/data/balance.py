"""Deals a batch's rows to the ranks so that none waits long for another. The step's gradients stay the same."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hyper_parallel.data.samples import Samples
from hyper_parallel.transport.arrays import Array


@dataclass(frozen=True)
class Balance:
    """All rows are equally long, so they differ only in their attention and in their labels."""

    ranks: int
    together: int  # neighbouring rows that must stay in one micro-batch
    pair_cost: int  # of a query and a key that it sees
    label_cost: int

    def order(self, samples: Samples, chosen: Array, size: int) -> Array:
        """For each place of a batch, the one whose row it takes. A rank has a run of the places."""
        labelled, fed, pairs = samples.tallies(chosen).T
        padding, work = samples.length - fed, np.zeros(size, np.int64)
        attention = pairs + padding * (padding + 1) // 2 if samples.is_packed else 0
        work[: len(chosen)] = self.pair_cost * attention + self.label_cost * labelled
        return dealt(work, self.ranks, self.together)


def dealt(work: Array, ranks: int, together: int) -> Array:
    """The heaviest first, back and forth. Ranks wait for each other in every micro-batch, and so get alike rows.

    Among equals the order stays, so the padding at a batch's end comes last on each rank.
    """
    groups = work.reshape(-1, together).sum(1)
    if not np.ptp(groups):
        return np.arange(len(work))
    rounds = np.argsort(-groups, kind="stable").reshape(-1, ranks)
    rounds[1::2] = rounds[1::2, ::-1]
    return np.ravel(rounds.T[..., None] * together + np.arange(together))
