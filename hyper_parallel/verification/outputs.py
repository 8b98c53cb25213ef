"""Compares what each module returned in the first step, without being told how the plan has cut it.

Batch, sequence, heads, micro-batches and experts' tokens only choose and reorder rows. So each row is compared with the
row of the reference that it is nearest to, or with a run of that row where the features are split.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.platform.common.collectives import filled_ranges
from hyper_parallel.transport.arrays import Array
from hyper_parallel.verification.causes import Causes, Copy, distance, typical
from hyper_parallel.verification.recording import Recording
from hyper_parallel.verification.report import Check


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


class _Worst(NamedTuple):
    error: float
    copies: list[Copy]
    reference: Array


def output_checks(reference: Recording, ranks: Sequence[Recording], causes: Causes, loss_agrees: bool) -> list[Check]:
    """A module may return a term of a sum, or padding, that is put right further on. So a departure counts only if it
    reaches the model's output or the loss, through every module around it."""
    found = _measure(reference, ranks)
    departing = {name for name, worst in found.items() if worst.error > causes.tolerance}
    agreeing = found.keys() - departing
    if loss_agrees and "" not in departing:
        agreeing.add("")
    checks, previous = [], None
    for name, worst in found.items():
        if name not in departing:
            checks.append(Check("output", name, 1, worst.error, causes.tolerance))
            previous = name
        elif agreeing.isdisjoint(_around(name)):
            is_first = all(check.passed for check in checks)
            cause = _cause(worst, reference.modules[name][0], previous, causes, len(ranks)) if is_first else ""
            checks.append(Check("output", name, 1, worst.error, causes.tolerance, cause))
    return checks


def _measure(reference: Recording, ranks: Sequence[Recording]) -> dict[str, _Worst]:
    """In the order in which the reference's modules returned."""
    expected: dict[tuple[str, int, int], list[Array]] = {}  # a shared module may return rows of several widths
    for output in reference.outputs:
        expected.setdefault((output.module, output.position, output.rows.shape[1]), []).append(output.rows)
    wholes: dict[tuple[str, int], list[Array]] = {}
    for (name, position, _), calls in expected.items():
        wholes.setdefault((name, position), []).append(np.concatenate(calls))
    copies: dict[tuple[str, int, int], list[Copy]] = {}
    for rank in ranks:
        own: dict[tuple[str, int, int], list[Array]] = {}
        for name, position, rows, members in rank.outputs:
            if (name, position) in wholes and members in (None, reference.modules[name][1]):
                own.setdefault((name, position, rows.shape[1]), []).append(rows)
        for key, calls in own.items():
            copies.setdefault(key, []).append(Copy(rank.coordinate, key[0], np.concatenate(calls)))
    found: dict[str, _Worst] = {}
    for (name, position, _), alike in copies.items():
        for copy in alike:
            fits = [
                _Worst(distance(copy.values, nearest, typical([nearest[np.abs(nearest) < 1e30]])), alike, whole)
                for whole in wholes[name, position]
                if (nearest := counterpart(copy.values, whole, len(ranks))) is not None
            ]
            best = min(fits, key=lambda fit: fit.error, default=None)
            if best and (name not in found or best.error > found[name].error):
                found[name] = best._replace(copies=[copy, *(other for other in alike if other is not copy)])
    return {name: found[name] for name, _ in wholes if name in found}


def _around(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _cause(worst: _Worst, kind: str, previous: str | None, causes: Causes, ranks: int) -> str:
    def nearest(rows: Array, any_scale: bool = False) -> Array:
        found = counterpart(rows, worst.reference, ranks, any_scale=any_scale)
        assert found is not None
        return found

    rows = worst.copies[0].values
    if not np.isfinite(rows).all():
        return "it holds NaN or infinity"
    if scaled := causes.of_scale(rows, nearest(rows, any_scale=True)):
        return scaled
    for axis, along in causes.lines(worst.copies):
        if distance(total := np.sum(along, 0), nearest(total)) <= causes.tolerance:
            return f"it is never summed over {axis!r}: each rank holds only its own term"
    shift = rows.mean(0) - worst.reference.mean(0) if rows.shape[1] == worst.reference.shape[1] else 0
    for _ in range(3):  # the better the shift is known, the more rows find their own counterpart
        shift = np.median(rows - nearest(rows - shift), 0)
    if len(rows) > 2 and distance(rows - shift, nearest(rows - shift)) <= causes.tolerance:
        return "every row is off by the same vector, as when each rank adds a bias before the ranks' terms are summed"
    if "BatchNorm" in kind:
        return f"a {kind} takes its statistics from this rank's samples only"
    where = f"in this {kind}, or between it and {previous!r}, which agrees" if previous else f"in this {kind} or before"
    if causes.axes.get("cp", 1) > 1:
        return f"the fault lies {where}. Under 'cp', all that mixes tokens or counts positions needs a style"
    return f"the fault lies {where}"
