"""Compares the recordings of a parallel run with that of one process."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from hyper_parallel.transport.arrays import Array
from hyper_parallel.verification.causes import Causes, Copy, distance, typical
from hyper_parallel.verification.outputs import output_checks
from hyper_parallel.verification.recording import Recording, Values
from hyper_parallel.verification.report import Check

TOLERANCES = {"bfloat16": 1e-1, "float16": 2e-2}
FLOAT32_TOLERANCE = 1e-3
# With its usual eps, Adam turns a gradient that is mostly rounding into a full step, and sound runs drift apart.
CALM_EPS = 1e-3
_LATER = 3  # times the tolerance: after a step, the weights differ by rounding too
_NOISE = 1e-2  # a gradient this much smaller than the others is held to their scale: it may be all rounding


def compare(
    reference: Recording, ranks: Sequence[Recording], axes: Mapping[str, int], tolerance: float | None = None
) -> list[Check]:
    """By default, the tolerance is that of the narrowest dtype in which a module returned its output."""
    if not all(math.isfinite(numbers["loss"]) for numbers in reference.numbers):
        raise ValueError(
            "The loss of one process is not finite, so there is nothing to compare with. Check the batch, or lower "
            "the learning rate."
        )
    if tolerance is None:
        dtypes = reference.dtypes.union(*(rank.dtypes for rank in ranks))
        tolerance = max((TOLERANCES[dtype] for dtype in dtypes), default=FLOAT32_TOLERANCE)
    return list(_Comparison(reference, ranks, Causes(axes, tolerance)).checks())


class _Comparison:
    def __init__(self, reference: Recording, ranks: Sequence[Recording], causes: Causes) -> None:
        self._reference, self._ranks, self._causes, self._tolerance = reference, ranks, causes, causes.tolerance
        # Elements whose gradient was mostly rounding. Adam moves them as far as any other, in a random direction.
        self._noisy = {name: np.zeros(values.shape, bool) for name, values in reference.weights[0].items()}

    def checks(self) -> Iterator[Check]:
        yield from self._start()
        for step in range(1, len(self._reference.gradients) + 1):
            loss, *others = (self._number(kind, step) for kind in self._reference.numbers[step - 1])
            if step == 1:
                yield from output_checks(self._reference, self._ranks, self._causes, loss.passed)
            yield loss
            yield from self._gradients(step)
            yield from others
            if step in self._reference.weights:
                yield from self._weights(step)

    def _copies(self, values_of: Callable[[Recording], Values]) -> dict[str, list[Copy]]:
        """By the parameter's first name in the reference."""
        copies: dict[str, list[Copy]] = {}
        for rank in self._ranks:
            for name, values in values_of(rank).items():
                first = self._reference.aliases.get(name, name)
                copies.setdefault(first, []).append(Copy(rank.coordinate, name, values))
        return copies

    def _start(self) -> Iterator[Check]:
        expected, copies = self._reference.weights[0], self._copies(lambda rank: rank.weights[0])
        for name in {**expected, **copies}:
            if name not in expected or name not in copies:
                lacking = "no rank holds it" if name in expected else "the plan has added it to the model"
                yield Check("weight", name, 0, math.inf, self._tolerance, f"{lacking}, or changed its name")
                continue
            error, worst = _worst(copies[name], expected[name])
            cause = ""
            if error > self._tolerance:
                cause = self._causes.of_values(worst.values, expected[name]) or (
                    "the plan gave it other values, by initialising it again or by loading the wrong part"
                )
            yield Check("weight", name, 0, error, self._tolerance, cause)

    def _number(self, kind: str, step: int) -> Check:
        expected = np.array(self._reference.numbers[step - 1][kind])
        copies = [Copy(rank.coordinate, "", np.array(rank.numbers[step - 1][kind])) for rank in self._ranks]
        # A mean over many tokens hides much, so it is held more tightly.
        tolerance = self._tolerance * (1 if step == 1 else _LATER) / (10 if kind == "loss" else 1)
        (error, worst), cause = _worst(copies, expected), ""
        if error > tolerance:
            scaled = self._causes.of_values(worst.values, expected) or f"it is {worst.values}, not {expected}"
            cause = scaled if "size of" in scaled else f"{scaled}. {_NUMBER_HINTS[kind] if step == 1 else _LATER_HINT}"
        return Check(kind, "", step, error, tolerance, cause)

    def _gradients(self, step: int) -> Iterator[Check]:
        expected, copies = self._reference.gradients[step - 1], self._copies(lambda rank: rank.gradients[step - 1])
        floor, previous = _NOISE * typical(list(expected.values())), None
        tolerance = self._tolerance * (1 if step == 1 else _LATER)
        for name in self._in_backward_order([name for name in expected if name in copies]):
            error, worst = _worst(copies[name], expected[name], floor)
            if error <= tolerance:
                previous = name
                for copy in copies[name]:
                    self._noisy[name] |= np.abs(copy.values - expected[name]) > 0.03 * np.abs(expected[name])
                yield Check("gradient", name, step, error, tolerance)
            else:
                cause = self._gradient_cause([worst, *(c for c in copies[name] if c is not worst)], expected[name])
                after = f"after {previous!r}, whose gradient agrees" if previous else "between the loss and here"
                vague = f"backward goes wrong {after}. Look for a collective whose backward is not its adjoint"
                yield Check("gradient", name, step, error, tolerance, cause or (vague if step == 1 else _LATER_HINT))

    def _gradient_cause(self, copies: Sequence[Copy], expected: Array) -> str | None:
        if not any(copy.values.any() for copy in copies):
            return "no gradient reaches it: it is frozen or replaced, or the graph is cut above it"
        if not expected.any():
            return "one process gives it no gradient: the plan has unfrozen it, or uses it somewhere else"
        return self._causes.of_values(copies[0].values, expected) or self._causes.of_copies(copies, expected)

    def _in_backward_order(self, names: Sequence[str]) -> list[str]:
        returned = {name: turn for turn, name in enumerate(dict.fromkeys(o.module for o in self._reference.outputs))}

        def turn_of(name: str) -> int:
            while name and name not in returned:
                name = name.rpartition(".")[0]
            return returned.get(name, -1) if name else -1

        return sorted(names, key=turn_of)[::-1]

    def _weights(self, step: int) -> Iterator[Check]:
        """What the steps changed is compared: beside a whole weight, a wrong update would be too small to see."""
        start, end = self._reference.weights[0], self._reference.weights[step]
        tolerance = min(10 * self._tolerance, 0.3)
        for name, copies in self._copies(lambda rank: rank.weights[step]).items():
            if name not in end or any(copy.values.shape != end[name].shape for copy in copies):
                continue  # it has failed at the start
            kept = ~self._noisy[name]
            expected = (end[name] - start[name])[kept]
            changes = [copy._replace(values=(copy.values - start[name])[kept]) for copy in copies]
            rounding = step * float(np.finfo(np.float32).eps) * typical([end[name]])
            error, worst = _worst(changes, expected, rounding / tolerance)
            cause = ""
            if error > tolerance and not worst.values.any():
                cause = "it did not move: the optimizer does not own the parameter that the model uses"
            elif error > tolerance:
                scaled = self._causes.of_scale(worst.values, expected)
                cause = f"of its change, {scaled}" if scaled else _UPDATE_HINT
            yield Check("weight", name, step, error, tolerance, cause)


_NUMBER_HINTS = {
    "loss": "Check that each rank's labels belong to its inputs, and that its loss is weighted by its tokens",
    "gradient norm": "Each element must count once, over all shards and stages",
}
_LATER_HINT = "The first step agreed, so something is stale or left over from it"
_UPDATE_HINT = "the optimizer treats a shard differently from the whole, or the ranks' settings differ"


def _worst(copies: Sequence[Copy], expected: Array, floor: float = 0.0) -> tuple[float, Copy]:
    return max(((distance(copy.values, expected, floor), copy) for copy in copies), key=lambda pair: pair[0])
