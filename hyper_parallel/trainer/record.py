"""Tells the user how a run goes, on the screen and in files."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.errors import UsageError
from hyper_parallel.runtime import get_rank, get_world_size
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.metrics import RunFiles, claim
from hyper_parallel.trainer.progress import show_progress
from hyper_parallel.trainer.tensorboard import write_events

Row = dict[str, Any]


def say(text: str) -> None:
    if get_rank() == 0:
        print(text, flush=True)


class Record(contextlib.ExitStack):
    """Every rank makes one and gets the same rows, but only rank 0 writes."""

    def __init__(self, config: Config, steps_done: int, has_steps: bool) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self._config = config
        self._files: RunFiles | None = None
        self._viewers: list[Callable[[Row], None]] = []
        try:
            ObjectCollectives("opening the run's files").on_first(lambda: self._open(steps_done, has_steps))
        except ValueError as error:
            self.close()
            raise UsageError(str(error)) from None
        self._tokens, self._seconds = 0, 0.0

    def count(self, row: Row, started: float) -> None:
        """Only the steps' own time counts towards the speed: not that of saves or evaluation."""
        self._tokens += row["tokens"]
        self._seconds += time.perf_counter() - started

    def log(self, row: Row, *, durably: bool) -> None:
        self.rows.append(row := {**row, "tokens_per_s": self._tokens / self._seconds})
        self._tokens, self._seconds = 0, 0.0
        if self._files:
            self._files.log(row, durably=durably)
        for view in self._viewers:
            view(row)

    def finish(self, summary: Row) -> None:
        if self._files:
            self._files.finish({"config": self._config.model_dump(mode="json"), **summary})

    def _open(self, steps_done: int, has_steps: bool) -> None:
        train = self._config.train
        self._files = self.enter_context(claim(train.checkpoint.folder))
        if has_steps:
            self._files.rewind(steps_done)
            self._viewers.append(self.enter_context(show_progress(steps_done, train.max_steps)))
            if train.logging.tensorboard:
                self._viewers.append(self.enter_context(write_events(train.checkpoint.folder, steps_done)))


def headline(config: Config, parameters: int) -> str:
    train, paths = config.train, config.data.train_path or "the Python documentation"
    sizes = {axis: getattr(train.accelerator, axis) for axis in ("dp_replicate", "dp_shard", "tp", "cp", "pp", "ep")}
    layout = ", ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)
    return (
        f"Training {config.model.weights_path or config.model.name} ({parameters:,} parameters) on "
        f"{paths if isinstance(paths, str) else ', '.join(paths)}: {train.backend}, {get_world_size()} x {train.device}"
        + (f" ({layout})" if layout else "")
    )
