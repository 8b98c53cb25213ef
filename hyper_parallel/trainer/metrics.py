"""Tells the user how a run goes, on the screen and in files."""

from __future__ import annotations

import contextlib
import importlib
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np

from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.errors import UsageError
from hyper_parallel.platform import Group, Tensor, memory
from hyper_parallel.runtime import get_rank, get_world_size
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.run_files import RunFiles, claim
from hyper_parallel.transport.wire import Json

Row: TypeAlias = Json


def say(text: str) -> None:
    if get_rank() == 0:
        print(text, flush=True)


class MetricsProcessor(contextlib.ExitStack):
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
    return (
        f"Training {config.model.weights_path or config.model.name} ({parameters:,} parameters) on "
        f"{paths if isinstance(paths, str) else ', '.join(paths)}: {train.backend}, {get_world_size()} x {train.device}"
        + (f" ({train.accelerator})" if get_world_size() > 1 else "")
    )


@contextlib.contextmanager
def show_progress(steps_done: int, max_steps: int) -> Iterator[Callable[[Json], None]]:
    """Yields the function that shows a row of metrics."""
    if not sys.stdout.isatty():
        width = len(str(max_steps))
        yield lambda row: print(f"step {row['step']:{width}}/{max_steps}  {_figures(row)}", flush=True)
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, refresh_per_second=4) as bar:
        task = bar.add_task("", total=max_steps, completed=steps_done)
        yield lambda row: bar.update(task, completed=row["step"], description=_figures(row))


def _figures(row: Json) -> str:
    text = "loss {loss:.4f}  grad_norm {grad_norm:.3f}  lr {lr:.2e}  {tokens_per_s:,.0f} tok/s".format(**row)
    if "eval_loss" in row:
        text += f"  eval_loss {row['eval_loss']:.4f}"
    if row.get("skipped"):
        text += "  skipped: " + ("float16 overflow" if "loss_scale" in row else "not finite")
    return text


@contextlib.contextmanager
def write_events(folder: Path, steps_done: int) -> Iterator[Callable[[Json], None]]:
    """Yields the function that writes a row. TensorBoard hides what an earlier run wrote after `steps_done`."""
    library = importlib.import_module("tensorboardX")
    with library.SummaryWriter(
        str(folder.absolute() / "tensorboard"), purge_step=steps_done + 1, flush_secs=10
    ) as writer:

        def write(row: Json) -> None:
            for key, value in row.items():
                if key != "step" and not isinstance(value, list) and math.isfinite(value):
                    writer.add_scalar(key, float(value), row["step"])

        yield write


def count_parameters(parameters: Iterable[Tensor], everyone: Group) -> Json:
    """Padding never counts, and a replicated element counts once in the total."""
    held = counted = 0
    for parameter in parameters:
        layout = layout_of(parameter)
        assert layout is not None
        held += layout.local_count
        counted += layout.local_count * layout.is_first_replica
    own = memory.from_numpy(np.array([[held, counted]], np.int64), everyone.device_type)
    counts = memory.to_numpy(everyone.all_gather([own], [(everyone.size, 2)], "counting parameters")()[0])
    return {"parameters": int(counts[:, 1].sum()), "local_parameters": counts[:, 0].tolist()}
