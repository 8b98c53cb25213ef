"""Tells the user how a run goes, on the screen and in files."""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.errors import UsageError
from hyper_parallel.platform import Group, Tensor, memory
from hyper_parallel.runtime import get_rank, get_world_size
from hyper_parallel.runtime.environment import is_relayed
from hyper_parallel.runtime.output import lossy_output
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.interruptions import Interruptions, Lost
from hyper_parallel.trainer.run_files import Row, RunFiles, claim
from hyper_parallel.trainer.run_files import read_metrics as read_metrics
from hyper_parallel.trainer.wandb_log import log_to_wandb
from hyper_parallel.transport.wire import Json

_MOST_HELD_BYTES = 1 << 20


def say(text: str) -> None:
    if get_rank() == 0:
        with lossy_output():
            print(text, flush=True)


class MetricsProcessor(contextlib.ExitStack):
    """Every rank makes one and gets the same rows, but only rank 0 writes them to the run's folder.

    With `keeps_rows`, each rank also sets them aside in a temporary file, for `rows`.
    """

    def __init__(
        self, config: Config, steps_done: int, has_steps: bool, peak_flops: float | None, keeps_rows: bool
    ) -> None:
        super().__init__()
        self._config, self._peak_flops, self.has_logged = config, peak_flops, False
        self._files: RunFiles | None = None
        self._interruptions: Interruptions | None = None
        self._viewers: list[Callable[[Row], None]] = []
        self._kept = self.enter_context(tempfile.SpooledTemporaryFile(_MOST_HELD_BYTES)) if keeps_rows else None  # noqa: SIM115
        try:
            opening = ObjectCollectives("opening the run's files")
            # The row of the step that was resumed from, if its evaluation is still to do.
            self.unevaluated: Row | None = opening.on_first(lambda: self._open(steps_done, has_steps))
        except ValueError as error:
            self.close()
            raise UsageError(str(error)) from None
        self._tokens, self._flops, self._seconds = 0, 0, 0.0

    @property
    def lost(self) -> Lost:
        """Only rank 0 knows."""
        return self._interruptions.total if self._interruptions else Lost()

    def count(self, row: Row, started: float) -> None:
        """Only the steps' own time counts towards the speed: not that of saves or evaluation."""
        self._tokens += row["tokens"]
        self._flops += row["flops"]
        self._seconds += time.perf_counter() - started
        if self._interruptions:
            self._interruptions.note(row["step"])

    def note_save(self, step: int) -> None:
        if self._interruptions:
            self._interruptions.note(step, is_saved=True)

    def note_finished_save(self) -> None:
        if self._interruptions:
            self._interruptions.note_finished_save()

    def log(self, row: Row, *, durably: bool) -> None:
        row = {**row, "tokens_per_s": self._tokens / self._seconds, "flops_per_s": self._flops / self._seconds}
        if self._peak_flops:
            row["mfu"] = row["flops_per_s"] / self._peak_flops
        self._tokens, self._flops, self._seconds = 0, 0, 0.0
        if self._files:
            self._files.log(row, durably=durably)
        self._pass_on(row)

    def amend(self, row: Row) -> None:
        if self._files:
            self._files.amend(row)
        self._pass_on(row)

    def rows(self) -> list[Row]:
        if self._kept is None:
            return []
        self._kept.seek(0)
        return list(map(json.loads, self._kept))

    def finish(self, summary: Row) -> None:
        if self._files and self._interruptions:
            config = self._config.model_dump(mode="json")
            self._files.finish({"config": config, **summary, "lost": self.lost.model_dump()})
            self._interruptions.end_in_order()

    def _pass_on(self, row: Row) -> None:
        self.has_logged = True
        if self._kept is not None:
            self._kept.write(json.dumps(row).encode() + b"\n")
        for view in self._viewers:
            view(row)

    def _open(self, steps_done: int, has_steps: bool) -> Row | None:
        train = self._config.train
        self._files = files = self.enter_context(claim(train.checkpoint.folder))
        self._interruptions = interruptions = Interruptions(train.checkpoint.folder, files.summary, steps_done)
        self.callback(interruptions.close)
        unevaluated = files.unevaluated(steps_done)
        if has_steps or unevaluated:
            if train.logging.wandb:  # first: it may refuse, and it prints
                send = self.enter_context(log_to_wandb(self._config, steps_done))
                self._viewers.append(lambda row: send(row["step"], _scalars(row)))
            interruptions.note(steps_done)  # before run.json, which had the total, is removed
            files.rewind(steps_done)
            if interruptions.latest.interruptions:
                say(f"The run was interrupted, which cost {interruptions.latest}.")
            self._viewers.append(self.enter_context(show_progress(steps_done, train.max_steps)))
            if train.logging.tensorboard:
                self._viewers.append(self.enter_context(write_events(train.checkpoint.folder, steps_done)))
        return unevaluated


def headline(config: Config, parameters: int) -> str:
    train, given = config.train, config.data.train_path or "the Python documentation"
    sources = [given] if isinstance(given, str) else [each if isinstance(each, str) else each.path for each in given]
    paths = [path for source in sources for path in ([source] if isinstance(source, str) else source)]
    return (
        f"Training {config.model.weights_path or config.model.name} ({parameters:,} parameters) on "
        f"{', '.join(paths)}: {train.backend}, {get_world_size()} x {train.device}"
        + (f" ({train.accelerator})" if get_world_size() > 1 else "")
    )


@contextlib.contextmanager
def show_progress(steps_done: int, max_steps: int) -> Iterator[Callable[[Json], None]]:
    """Yields the function that shows a row of metrics."""
    if not sys.stdout.isatty() or is_relayed(os.environ):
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
    if "mfu" in row:
        text += f"  mfu {row['mfu']:.1%}"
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
            for key, value in _scalars(row).items():
                writer.add_scalar(key, value, row["step"])

        yield write


def _scalars(row: Row) -> dict[str, float]:
    return {k: float(v) for k, v in row.items() if k != "step" and not isinstance(v, list) and math.isfinite(v)}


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
