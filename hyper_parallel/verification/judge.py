"""Rank 0's verdict on the first step, from a few hundred bytes a rank.

A rank sends one digest for all its weights of one shape and place. Copies are nearly always equal to the bit, and
only where digests differ does rank 0 ask for the sketches behind them, from a few ranks at a time.
"""

from __future__ import annotations

import hashlib
import struct
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.errors import listed
from hyper_parallel.transport.wire import Json, name_ranks

TIE = "tie "  # how the identity of a weight begins whose copies lie in other stages, and may have other names
# Replicas may differ by this share of their update: an accelerator's sums are not always taken in one order.
_DRIFT = 0.05
_MOST_NAMES = 3
_MOST_SENDERS = 128  # of sketches, in one round

Faults = dict[str, list[str]]  # a message with a place for names -> those names

_STARTED_APART = (
    "{} not the same on the ranks that replicate it, from the start. Seed all ranks alike. If these ranks are "
    "different pipeline stages, pass pp_mesh."
)
_DRIFTED = (
    "{} updated differently by the ranks that replicate it. Reduce the gradient over those ranks, as fully_shard "
    "does, and give them the same learning rate."
)
_NONE_MOVED = (
    "{} unchanged by the step, like every other weight of that optimizer. Check that backward runs, that gradients "
    "are not cleared before the step, and that MindSpore's optimizer is not one of mint.optim on the CPU."
)
_SOME_STILL = (
    "{} trainable but unchanged by the first step. That is fine if it had no gradient yet, like an idle expert or "
    "LoRA's A. Otherwise it is unused, or its update is too small for its dtype."
)


class Weight(NamedTuple):
    name: str
    identity: str  # equal on the ranks that must hold the same values
    owner: int | None  # the optimizer that trains it
    before: list[float]  # its sketches
    after: list[float]


class Verdict(NamedTuple):
    error: str = ""
    warning: str = ""
    waits: bool = False  # whether to look again after the next step


def shared_faults(everyone: ObjectCollectives, faults: Faults) -> str:
    """The faults of all ranks, in words."""
    text: str = everyone.consult_distinct(
        faults, None, lambda found, ranks: [_describe([found[index] for index, _ in ranks])] * len(ranks)
    )
    return text


def judge_step(
    everyone: ObjectCollectives, weights: Sequence[Weight], faults: Faults, *, stage: int, may_idle: bool, is_idle: bool
) -> Verdict:
    places: defaultdict[str, list[Weight]] = defaultdict(list)
    for weight in weights:
        places[weight.identity].append(weight)
    bundles = {_digest(f"{'' if key.startswith(TIE) else stage} {key}".encode()): each for key, each in places.items()}
    table = {"faults": faults, "stage": stage, "may_idle": may_idle, "is_idle": is_idle}
    table["weights"] = [(weight.name, weight.owner) for weight in weights]
    moved = sum(1 << at for at, weight in enumerate(weights) if weight.before != weight.after)
    own = f"{moved:x}", {place: _digest_of(bundle) for place, bundle in bundles.items()}
    judge = _Judge()
    answer = everyone.consult_distinct(table, own, judge.hear_all)
    while "wanted" in answer:
        sketches = {place: bundles[place] for place in answer["wanted"]}
        answer = everyone.consult(sketches.copy, judge.hear_sketches)
    return Verdict(*answer["verdict"])


def _digest_of(bundle: Sequence[Weight]) -> str:
    names = "" if bundle[0].identity.startswith(TIE) else " ".join(weight.name for weight in bundle)
    numbers = [number for weight in bundle for sketch in (weight.before, weight.after) for number in sketch]
    return _digest(names.encode(errors="replace") + struct.pack(f"{len(numbers)}d", *numbers))


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


class _Judge:
    """On rank 0. Its answers ask for sketches, or give the verdict."""

    def hear_all(self, tables: list[Json], ranks: list[tuple[int, Any]]) -> list[Json]:
        self._tables, self._size = tables, len(ranks)
        if error := _describe([tables[index]["faults"] for index, _ in ranks]):
            return self._rule(Verdict(error))
        self._moved = [0] * len(tables)  # a bit for each weight of a table: whether it has on any rank
        self._holders: defaultdict[str, dict[str, list[int]]] = defaultdict(dict)  # by place and digest
        for rank, (index, (moved, digests)) in enumerate(ranks):
            self._moved[index] |= int(moved, 16)
            for place, digest in digests.items():
                self._holders[place].setdefault(digest, []).append(rank)
        self._doubts: deque[tuple[str, list[list[int]]]] = deque()
        for place, by_digest in self._holders.items():
            first, *others = by_digest.values()
            for start in range(0, len(others), _MOST_SENDERS - 1):
                self._doubts.append((place, [first, *others[start : start + _MOST_SENDERS - 1]]))
        return self._ask()

    def hear_sketches(self, reports: list[Json]) -> list[Json]:
        faults: list[Faults] = [{} for _ in reports]
        for place, alike in self._asked:
            for copies in _copies([(ranks, map(Weight._make, reports[ranks[0]][place])) for ranks in alike]):
                holders, names, before, after = zip(*copies)
                if message := _fault(np.array(before), np.array(after)):
                    for ranks, name in zip(holders, names):
                        for rank in ranks:
                            faults[rank].setdefault(message, []).append(name)
        return self._rule(Verdict(error)) if (error := _describe(faults)) else self._ask()

    def _ask(self) -> list[Json]:
        wanted: defaultdict[int, list[str]] = defaultdict(list)
        self._asked = []
        while self._doubts and len(wanted.keys() | {ranks[0] for ranks in self._doubts[0][1]}) <= _MOST_SENDERS:
            self._asked.append(doubt := self._doubts.popleft())
            for ranks in doubt[1]:
                wanted[ranks[0]].append(doubt[0])
        if not wanted:
            return self._rule(self._on_movement())
        return [{"wanted": wanted.get(rank, [])} for rank in range(self._size)]

    def _on_movement(self) -> Verdict:
        moved: dict[tuple[int, int], dict[str, bool]] = {}  # by stage and optimizer: whether any part of a weight has
        for table, bits in zip(self._tables, self._moved):
            for at, (name, owner) in enumerate(table["weights"]):
                if owner is not None:
                    own = moved.setdefault((table["stage"], owner), {})
                    own[name] = own.get(name, False) or bool(bits >> at & 1)
        stuck = [name for own in moved.values() if not any(own.values()) for name in own]
        still = [name for own in moved.values() for name, has_moved in own.items() if not has_moved]
        if still and any(table["may_idle"] for table in self._tables):
            return Verdict(waits=True)
        if any(table["is_idle"] for table in self._tables):
            return Verdict(warning="The learning rate is still 0, so the audit cannot tell whether the weights train.")
        return Verdict(_sentence(_NONE_MOVED, stuck), _sentence(_SOME_STILL, still))

    def _rule(self, verdict: Verdict) -> list[Json]:
        return [{"verdict": verdict}] * self._size


def _copies(bundles: Sequence[tuple[list[int], Iterable[Weight]]]) -> Iterator[list[tuple[list[int], str, Any, Any]]]:
    """For each weight that several of the bundles have: their ranks, its name and its sketches."""
    groups: dict[str, dict[int, tuple[list[int], str, Any, Any]]] = {}
    for ranks, weights in bundles:
        for name, identity, _, before, after in weights:
            group = groups.setdefault("" if identity.startswith(TIE) else name, {})
            if known := group.get(ranks[0]):  # two ties of one shape, or two parts with one name: their sums must agree
                before, after = np.add(before, known[2]).tolist(), np.add(after, known[3]).tolist()
            group[ranks[0]] = ranks, name, before, after
    return (list(group.values()) for group in groups.values() if len(group) > 1)


def _fault(before: Any, after: Any) -> str:
    allowed = _DRIFT * np.linalg.norm(after - before, axis=1).max() + 1e-12 * np.abs(before).max()
    if np.linalg.norm(after - after[0], axis=1).max() > allowed:
        return _DRIFTED if np.allclose(before, before[0], rtol=1e-9, atol=0) else _STARTED_APART
    return ""


def _describe(faults: Sequence[Faults]) -> str:
    lines = []
    for message in dict.fromkeys(message for own in faults for message in own):
        if ranks := [rank for rank, own in enumerate(faults) if own.get(message)]:
            where = f" (On {name_ranks(ranks)}.)" if len(ranks) < len(faults) else ""
            lines.append(_sentence(message, (name for rank in ranks for name in faults[rank][message])) + where)
    return "\n".join(lines)


def _sentence(message: str, names: Iterable[str]) -> str:
    quoted = [name if " " in name else repr(name) for name in dict.fromkeys(names)]
    subject = f"{listed(quoted, most=_MOST_NAMES)} {'is' if len(quoted) == 1 else 'are'}"
    return message.format(subject) if quoted else ""
