"""The files that record a run: metrics.jsonl and run.json. Only rank 0 writes them."""

from __future__ import annotations

import contextlib
import json
import math
from pathlib import Path
from typing import Any

from hyper_parallel.errors import UsageError


class RunFiles:
    def __init__(self, folder: Path, steps_done: int = 0) -> None:
        """What an earlier run recorded after `steps_done` is dropped, so that each step appears once."""
        self._metrics, self._summary = folder / "metrics.jsonl", folder / "run.json"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            kept = [row for row in read_metrics(folder) if row["step"] <= steps_done]
            _replace(self._metrics, "".join(map(_line, kept)))
            self._summary.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"train.checkpoint.output_dir '{folder}' cannot be written: {error}.") from None

    def log(self, row: dict[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_line(row))

    def finish(self, summary: dict[str, Any]) -> None:
        _replace(self._summary, json.dumps(summary, indent=2) + "\n")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """A line that a killed run left unfinished is passed over."""
    rows = []
    with contextlib.suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]


def _line(row: dict[str, Any]) -> str:
    # JSON has no NaN or infinity.
    valid = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
    }
    return json.dumps(valid) + "\n"


def _replace(path: Path, text: str) -> None:
    unfinished = path.with_name(f".{path.name}.partial")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
