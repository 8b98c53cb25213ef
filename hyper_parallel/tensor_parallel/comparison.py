"""Compares a split block with its unsplit self, and finds where its random ops need a stream for each rank.

All ranks must make the same runs, since a block may communicate. So each finding is shared before it is acted on.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.errors import listed
from hyper_parallel.platform import get_platform, modules
from hyper_parallel.platform.common.collectives import gathered_numbers
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.tensor_parallel.counts import readings
from hyper_parallel.tensor_parallel.results import is_near, wrong_results
from hyper_parallel.tensor_parallel.trial import Run, Setting, Trial

_NOWHERE = 1 << 30
_UNLESS = "If the block is right as it is, pass check=False to parallelize_module."


class Finding(NamedTuple):
    forks: frozenset[str] = frozenset()  # the layers after which each rank must draw apart
    is_thin: bool = False  # the call had a single token, which shows little of attention


class Comparison:
    def __init__(self, trial: Trial, label: str, refuses: bool) -> None:
        self._trial, self._label, self._refuses, self._ranks = trial, label, refuses, trial.group
        self._doing = f"comparing {label} with its unsplit self"
        self._checks = get_platform().comm.group(trial.group.ranks, trial.group.device_type, "checks")

    def finding(self) -> Finding:
        """Raises if the block computes something else when it is split."""
        split = self._trial.run(Setting())
        is_thin = any(math.prod(shape[:-1]) == 1 or shape[-2] == 1 for shape in split.opened)
        if not self._on_any_rank(any(stretch < len(split.layers) - 1 for stretch in split.drawing)):
            self._check(Setting(), split)
            return Finding(is_thin=is_thin)
        whole = self._check(Setting(in_eval=True), self._trial.run(Setting(in_eval=True)))
        return Finding(self._forks(split, whole and whole._replace(in_eval=False)), is_thin)

    def _check(self, setting: Setting, split: Run) -> Setting | None:
        """The setting under which the unsplit block runs, if there is one."""
        has_failed, suspect = self._on_any_rank(split.error is not None), None
        for counts in readings(self._trial.members, self._checks, self._doing):
            reading = setting._replace(is_whole=True, counts=counts)
            whole = self._trial.run(reading, split)
            is_complete = not has_failed and len(whole.arrivals) >= len(split.arrivals)
            if self._on_any_rank(whole.error is not None and not is_complete):
                continue
            place = self._first_difference(split, whole)
            if place is None and not has_failed:
                self._check_results(reading, split, whole)
                return reading
            suspect = suspect or (reading, whole, place or 0)
        if suspect is None or not self._refuses:
            return None
        reading, whole, place = suspect
        if not has_failed and self._hears_others(setting, split, place):
            return None
        mixes = self._first_difference(whole, self._trial.run(reading._replace(altered=0), split), but=0) is not None
        if not (has_failed or mixes):
            if not setting.in_eval and vars(self._trial.block)["training"]:  # it may draw in a way that we cannot see
                return self._check(Setting(in_eval=True), self._trial.run(Setting(in_eval=True)))
            if self._on_any_rank(bool(split.drawing or split.other_draws)):
                return reading  # it draws even in evaluation, so its values cannot be compared
        raise ValueError(self._explained(split, whole, place, has_failed, mixes)) from split.error

    def _check_results(self, reading: Setting, split: Run, whole: Run) -> None:
        """A Python number carries no gradient and is most likely only logged, so it warns."""
        if not self._refuses or self._ranks.size == 1:
            return
        keys, wrong = list(split.results), wrong_results(self._trial, reading, split, whole, self._on_any_rank)
        tensors = [keys.index(key) for key in wrong if not isinstance(split.results[key], float)]
        if (first := min(self._shared(min(tensors, default=_NOWHERE)))) != _NOWHERE:
            raise ValueError(self._explained_result(keys[first] if first < len(keys) else "a result", split))
        for key in wrong:
            warnings.warn(self._explained_result(key, split), stacklevel=2)

    def _hears_others(self, setting: Setting, split: Run, place: int) -> bool:
        """A block with a collective of its own was written for ranks, and has no unsplit self."""
        other = self._first_difference(split, self._trial.run(setting._replace(altered=0)), but=0)
        return other is not None and other <= place

    def _forks(self, split: Run, reading: Setting | None) -> frozenset[str]:
        trial, forks = self._trial, set[str]()
        whole = trial.run(reading, split) if reading else None
        if reading and whole:
            self._check_results(reading, split, whole)
        if whole and self._first_difference(split, whole) is None:
            return frozenset()  # such as a mask over tokens, which one process shares among all features too
        if self._first_difference(split, trial.run(Setting())) is not None:
            return frozenset()  # the draws follow no seed, so they differ already
        # An output that grows when unsplit, such as the attention weights, is this rank's own.
        pairs = list(zip(split.outputs, whole.outputs if whole else ()))
        kept = [i for i, (part, full) in enumerate(pairs) if part.shape == full.shape] if pairs else [0]
        for stretch, name in enumerate(split.layers[:-1]):
            if not self._on_any_rank(stretch in split.drawing):
                continue
            other = trial.run(Setting(reseeded=stretch))
            if self._first_difference(split, other) is None:
                continue
            before, after = ([*r.shared, *(t for i, t in enumerate(r.outputs) if i in kept)] for r in (split, other))
            is_changed = not all(is_near(a, b, split.is_coarse) for a, b in zip(before, after))
            if self._on_any_rank(is_changed and not trial.cuts_tokens):
                if not self._refuses:
                    continue
                raise ValueError(
                    f"After '{name}', {self._label} draws random numbers, as dropout does, both for this rank's "
                    "features and for a tensor that all ranks share. The first must differ among the ranks, and the "
                    f"second must not. Move the second before '{name}', or use a dropout module with ParallelDropout."
                )
            forks.add(name)
        return frozenset(forks)

    def _explained(self, split: Run, whole: Run, place: int, has_failed: bool, mixes: bool) -> str:
        name = whole.arrivals[place][0] if place < len(whole.arrivals) else whole.layers[-1]
        sources = _sources(whole)
        if has_failed:
            text = str(split.error).strip().partition("\n")[0][:200]
            error = f" ({type(split.error).__name__}: {text})" if split.error else ""
            symptom = f"{self._label} runs unsplit, but fails{error} when it is split among {self._ranks.size} ranks."
        else:
            symptom = (
                f"Split among {self._ranks.size} ranks, {self._label} does not compute what it does unsplit: other "
                f"values reach '{name}'."
            )
        if has_failed and (added := self._added()):
            cause = (
                f"{added} came after the plan, as an adapter does, and may be made for all features. Add it first, and "
                "split it like the layer that it wraps: LoRA's B beside a column-wise one, and A beside a row-wise one."
            )
        elif mixes:
            cause = (
                f"It combines features of {sources} that lie on different ranks. Most likely that is a fused "
                "projection, several in one layer, or else a norm or softmax over the features, or a head that the "
                "cut runs through. Use a layer for each projection, or give it output_layouts=Replicate() and "
                f"'{name}' input_layouts=Replicate()."
            )
        else:
            cause = (
                f"It treats a rank's features of {sources} as if they were all. Most likely it reshapes by a fixed "
                "head count: reshape with -1 for the heads, or divide the block's number of heads by "
                f"{self._ranks.size} after parallelize_module. Otherwise the plan leaves out a layer that works on "
                "the same features, such as a projection or an adapter."
            )
        return f"{symptom} {cause} {_UNLESS}"

    def _explained_result(self, key: str, split: Run) -> str:
        return (
            f"Split among {self._ranks.size} ranks, {self._label} does not compute what it does unsplit: {key} "
            f"differs. It takes a rank's features of {_sources(split)} for all, most likely in a mean, a norm or an "
            "auxiliary loss. Reduce that over the ranks inside the block, as with differentiable_all_reduce, or give "
            f"the layer output_layouts=Replicate() and the row-wise one input_layouts=Replicate(). {_UNLESS}"
        )

    def _added(self) -> str:
        weights = list(named_parameters(modules, self._trial.block))
        return listed([repr(name) for name, weight in weights if layout_of(weight) is None], most=2)

    def _first_difference(self, first: Run, second: Run, but: int | None = None) -> int | None:
        """The earliest arrival that differs on any rank, leaving out the one at index `but`."""
        place, is_coarse = _NOWHERE, first.is_coarse or second.is_coarse
        if self._ranks.index != but:
            pairs = enumerate(zip(first.arrivals, second.arrivals))
            place = next((i for i, ((_, a), (_, b)) in pairs if not is_near(a, b, is_coarse)), place)
            if len(first.arrivals) != len(second.arrivals):
                place = min(place, len(first.arrivals), len(second.arrivals))
        place = min(self._shared(place))
        return None if place == _NOWHERE else place

    def _on_any_rank(self, flag: bool) -> bool:
        return any(self._shared(flag))

    def _shared(self, number: int) -> Sequence[int]:
        return list(map(int, gathered_numbers(self._checks, np.array([number], np.int64), self._doing)[:, 0]))


def _sources(run: Run) -> str:
    arriving = {name for name, _ in run.arrivals}
    return listed([repr(layer) for layer in dict.fromkeys(run.layers) if layer not in arriving], most=4)
