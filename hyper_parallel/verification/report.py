"""The result of a verification."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field

from hyper_parallel.errors import listed

_MOST_SHOWN = 5


@dataclass(frozen=True)
class Check:
    """One comparison. `error` is relative, and that of the rank on which it is largest."""

    kind: str  # "weight", "output", "loss", "gradient" or "gradient norm"
    name: str  # of the module or parameter; "" is the whole model
    step: int  # from 1; 0 for the initial weights
    error: float
    tolerance: float
    cause: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def subject(self) -> str:
        if self.kind == "weight":
            return f"the weight {self.name!r} {f'after step {self.step}' if self.step else 'at the start'}"
        owner = f" of {self.name!r}" if self.name else " of the model" * (self.kind == "output")
        return f"the {self.kind}{owner} in step {self.step}"


@dataclass
class VerificationReport:
    """True if it passed. Its text is a table."""

    title: str
    checks: list[Check]  # in the order in which a run computes them
    notes: list[str] = field(default_factory=list)

    @property
    def departure(self) -> Check | None:
        """The first check that failed. Later ones usually follow from it."""
        return next((check for check in self.checks if not check.passed), None)

    @property
    def passed(self) -> bool:
        return self.departure is None

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_dict(self) -> dict[str, object]:
        return {
            "title": self.title,
            "passed": self.passed,
            "departure": self.departure and _plain(self.departure),
            "notes": self.notes,
            "checks": list(map(_plain, self.checks)),
        }

    def __str__(self) -> str:
        lines = [self.title, *(f"Note: {note}" for note in self.notes), ""]
        lines.append(f"{'':<14}{'step':>5}{'compared':>10}{'departing':>11}{'worst error':>13}{'tolerance':>11}")
        rows: dict[tuple[str, int], list[Check]] = {}
        for check in self.checks:
            rows.setdefault((check.kind, check.step), []).append(check)
        for (kind, step), checks in rows.items():
            worst, failed = max(checks, key=lambda check: check.error), sum(not check.passed for check in checks)
            lines.append(
                f"{kind:<14}{step:>5}{len(checks):>10}{failed:>11}{worst.error:>13.1e}{worst.tolerance:>11.0e}"
            )
        if (first := self.departure) is None:
            return "\n".join([*lines, "", "PASSED"])
        lines += ["", f"FAILED. The first to depart is {first.subject}, by {first.error:.2g}."]
        lines.append(f"Likely cause: {first.cause}.")
        if others := [repr(c.name) for c in rows[first.kind, first.step] if not c.passed and c is not first and c.name]:
            lines.append(f"After it: {listed(others, most=_MOST_SHOWN)}.")
        return "\n".join(lines)


class VerificationError(AssertionError):
    """The parallel run departs from one process."""

    def __init__(self, report: VerificationReport) -> None:
        super().__init__(report)
        self.report = report


def _plain(check: Check) -> dict[str, object]:
    """JSON has no infinity."""
    return {**asdict(check), "error": check.error if math.isfinite(check.error) else None, "passed": check.passed}
