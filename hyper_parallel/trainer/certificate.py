"""Verifies a transformers model under each axis in turn, as the table of families does."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from hyper_parallel.errors import RankFailedError, UsageError
from hyper_parallel.runtime import spawn
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.verify import RunFailedError, Verification, record_on
from hyper_parallel.verification.recording import Recording
from hyper_parallel.verification.report import VerificationReport

AXES = ("dp_shard", "tp", "cp", "ep", "pp")


@dataclass(frozen=True)
class Certificate:
    """For each axis a report, or why the model does not take it. A refusal is no failure."""

    name: str
    results: dict[str, VerificationReport | str]

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results.values() if not isinstance(result, str))

    def to_json(self) -> str:
        axes = {a: {"refused": r} if isinstance(r, str) else r.to_dict() for a, r in self.results.items()}
        return json.dumps({"model": self.name, "passed": self.passed, "axes": axes}, indent=2)

    def __str__(self) -> str:
        reports = [result for result in self.results.values() if not isinstance(result, str)]
        lines = [f"{self.name} against one process: the loss, every gradient and every weight"]
        lines += [*(f"Note: {note}" for report in reports[:1] for note in report.notes), ""]
        for axis, result in self.results.items():
            if isinstance(result, str):
                lines.append(f"{axis:<10}refused  {result}")
            elif first := result.departure:
                lines.append(f"{axis:<10}DIFFERS  first in {first.subject}, by {first.error:.2g}")
            else:
                lines.append(f"{axis:<10}agrees   worst error {max(check.error for check in result.checks):.1e}")
        return "\n".join([*lines, "", "PASSED" if self.passed else "FAILED"])


def certify(config: Config, ranks: int, steps: int, tolerance: float | None) -> Certificate:
    """One reference serves all axes: the model is shrunk once, and each run has the same micro-batches."""
    config = config.with_values({"train.micro_batch_size": 1, "train.global_batch_size": 2 * ranks})
    shared = Verification(config.with_values({"train.accelerator": {"dp_shard": ranks}}), ranks, steps, fits=ranks)
    layouts = [{"dp_shard": ranks if axis in ("dp_shard", "ep") else 1, axis: ranks} for axis in AXES]
    runs = [shared.parallel.with_values({"train.accelerator": layout}) for layout in layouts]
    try:
        (reference,) = spawn(record_on, (shared.reference, True, shared.device))
        if isinstance(reference, UsageError):
            raise reference
        by_rank = spawn(_record_all, (runs, shared.device), ranks)
    except RankFailedError as error:
        raise RunFailedError(str(error)) from None
    results = dict[str, VerificationReport | str]()
    for axis, run, found in zip(AXES, runs, zip(*by_rank)):
        shared.parallel = run
        results[axis] = (
            str(found[0]) if isinstance(found[0], UsageError) else shared.report(reference, list(found), tolerance)
        )
    return Certificate(str(config.model.weights_path), results)


def _record_all(rank: int, runs: Sequence[Config], device: str) -> list[Recording | UsageError]:
    return [record_on(rank, config, False, device) for config in runs]
