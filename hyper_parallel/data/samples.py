"""Numbered samples of one length, and the order in which a run takes them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.shuffle import shuffled
from hyper_parallel.transport.arrays import Array

IGNORED = -100  # the label of a position that has no loss


class Tally(NamedTuple):
    labelled: int  # labels that count
    fed: int  # tokens that are not padding
    pairs: int  # of a query and a key that it sees


class Samples(ABC):
    """A sample holds runs of tokens. Each token of a run but the first is a label, unless it is stored as `~id`."""

    length: int
    is_packed = False  # whether a model must keep the runs of a sample apart

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def runs(self, index: int) -> list[Array]: ...

    @abstractmethod
    def tallies(self, indices: Array) -> Array:
        """A `Tally` for each, as rows. It reads no tokens."""

    def chosen(self, positions: Array, seed: int) -> Array:
        """The samples at these places of a run."""
        return shuffled(positions, len(self), seed)

    def total(self, indices: Array | None = None) -> Tally:
        """By default, of all."""
        blocks = _counting(len(self)) if indices is None else [indices]
        return Tally(*sum((self.tallies(block).sum(0) for block in blocks), np.zeros(3, np.int64)).tolist())

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        return laid_out(self.runs(range(len(self))[index]), self.length)


def laid_out(runs: Sequence[Array], length: int) -> tuple[Array, Array]:
    """Token ids and their labels, in int64. Padding follows the last run."""
    ids, labels, start = np.zeros(length, np.int64), np.full(length, IGNORED, np.int64), 0
    for run in runs:
        places, start = slice(start, start + len(run) - 1), start + len(run) - 1
        ids[places], labels[places] = np.maximum(run, ~run)[:-1], np.where(run < 0, IGNORED, run)[1:]
    return ids, labels


class Concatenated(Samples):
    """One run of tokens, cut into samples. `labelled` has each one's labels, unless all tokens are learned."""

    def __init__(self, tokens: Array, length: int, labelled: Array | None) -> None:
        self._tokens, self.length, self._labelled = tokens, length, labelled

    def __len__(self) -> int:
        return -(-(len(self._tokens) - 1) // self.length)

    def runs(self, index: int) -> list[Array]:
        return [self._tokens[index * self.length : (index + 1) * self.length + 1]]

    def tallies(self, indices: Array) -> Array:
        fed = np.minimum(self.length, len(self._tokens) - 1 - indices * self.length)
        return np.stack([fed if self._labelled is None else self._labelled[indices], fed, fed * (fed + 1) // 2], 1)


class Packed(Samples):
    """`spans` has the start and stop of each run. `table` has where each sample's spans stop, and then its tally."""

    def __init__(self, tokens: Array, length: int, spans: Array, table: Array) -> None:
        self._tokens, self.length, self._spans, self._table = tokens, length, spans, table
        self.is_packed = len(spans) > len(table)

    def __len__(self) -> int:
        return len(self._table)

    def runs(self, index: int) -> list[Array]:
        spans = self._spans[self._table[index - 1, 0] if index else 0 : self._table[index, 0]]
        return [self._tokens[start:stop] for start, stop in spans.tolist()]

    def tallies(self, indices: Array) -> Array:
        return self._table[indices, 1:]


class Together(Samples):
    """The samples of several, numbered in turn."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        self.parts, self.length, self.is_packed = parts, parts[0].length, any(part.is_packed for part in parts)
        self._starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def runs(self, index: int) -> list[Array]:
        owner = int(np.searchsorted(self._starts, index, "right")) - 1
        return self.parts[owner].runs(index - int(self._starts[owner]))

    def tallies(self, indices: Array) -> Array:
        found = np.zeros((len(indices), 3), np.int64)
        for owner, are_its, own in _by_owner(indices, self._starts):
            found[are_its] = self.parts[owner].tallies(own)
        return found


class Mixed(Together):
    """An epoch has as many samples as all parts, but each part fills its weight's share of them.

    A part goes through its own shuffles in turn, so none of its samples is left out while others come again.
    """

    def __init__(self, parts: Sequence[Samples], weights: Sequence[float]) -> None:
        super().__init__(parts)
        relative = np.array(weights) / max(weights)
        self.wanted = wanted = len(self) * relative / relative.sum()
        self.quotas = np.ones(len(parts), np.int64) + np.maximum(0, wanted - 1).astype(np.int64)
        while excess := int(self.quotas.sum()) - len(self):
            gaps = self.quotas - wanted
            self.quotas[np.where(self.quotas > 1, gaps, -np.inf).argmax() if excess > 0 else gaps.argmin()] -= np.sign(
                excess
            )

    def chosen(self, positions: Array, seed: int) -> Array:
        found, epochs = super().chosen(positions, seed), positions // len(self)
        for owner, are_its, own in _by_owner(found.copy(), np.cumsum([0, *self.quotas])):
            places = epochs[are_its] * self.quotas[owner] + own
            found[are_its] = self._starts[owner] + self.parts[owner].chosen(places, seed + 1 + owner)
        return found


def _by_owner(indices: Array, starts: Array) -> Iterator[tuple[int, Array, Array]]:
    """Each part that some indices fall in, which those are, and their numbers within it."""
    owners = np.searchsorted(starts, indices, "right") - 1
    for owner in np.unique(owners).tolist():
        yield owner, owners == owner, indices[owners == owner] - starts[owner]


def _counting(count: int, step: int = 1 << 16) -> Iterator[Array]:
    return (np.arange(start, min(start + step, count)) for start in range(0, count, step))
