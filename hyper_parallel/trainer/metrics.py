"""Tells the user how a run goes, on the screen and in files."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import json
import math
import os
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
from hyper_parallel.trainer.wandb_log import log_to_wandb
from hyper_parallel.transport.wire import Json

METRICS, SUMMARY = "metrics.jsonl", "run.json"
_ROW_KEYS, _SUMMARY_KEYS = {"step", "loss", "grad_norm", "lr", "tokens_per_s"}, {"config", "local_parameters"}
TIMINGS = ("tokens_per_s", "flops_per_s", "mfu")  # the keys that differ between two runs of one config
_ROW_START = b'{"step": '
Row: TypeAlias = Json


class RunFiles:
    def __init__(self, folder: Path) -> None:
        self._metrics, self._summary = folder / METRICS, folder / SUMMARY

    def rewind(self, steps_done: int) -> None:
        """Drop what an earlier run recorded after this step, so that each appears once. Lines not ours are kept."""
        lines = _lines(self._metrics)
        kept = [line for line in lines if (row["step"] <= steps_done if (row := _row(line)) else not _is_torn(line))]
        _replace(self._metrics, b"".join(line + b"\n" for line in kept))
        self._summary.unlink(missing_ok=True)

    def log(self, row: Json, *, durably: bool = False) -> None:
        # JSON has no NaN or infinity.
        valid = {
            k: None if isinstance(value, float) and not math.isfinite(value) else value for k, value in row.items()
        }
        with _writing(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(valid) + "\n")
            if durably:
                file.flush()
                os.fsync(file.fileno())

    def finish(self, summary: Json) -> None:
        """That of a run which had already ended stays."""
        if not self._summary.exists():
            _replace(self._summary, json.dumps(summary, indent=2).encode() + b"\n")


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[RunFiles]:
    """Make the folder, and keep other runs out of it."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another run is writing to '{folder}'. Wait for it, or choose another train.checkpoint.output_dir."
            ) from None
        except OSError:  # some network file systems have no locks
            pass
        yield RunFiles(folder)
    finally:
        os.close(descriptor)


def check_files_are_ours(folder: Path) -> None:
    """A run replaces both, so it must not start among another program's."""
    rows, summary = _lines(folder / METRICS), b"".join(_lines(folder / SUMMARY))
    foreign = {
        METRICS: not (any(map(_row, rows)) or all(map(_is_torn, rows))),
        SUMMARY: summary and not _object_with(summary, _SUMMARY_KEYS),
    }
    for name in filter(foreign.get, foreign):
        raise UsageError(
            f"'{folder / name}' was not written by the trainer, which would replace it. Move it, or choose another "
            "train.checkpoint.output_dir."
        )


def read_metrics(folder: Path) -> list[Json]:
    """A line that a killed run left unfinished is passed over."""
    return list(filter(None, map(_row, _lines(folder / METRICS))))


def _lines(path: Path) -> list[bytes]:
    try:
        return path.read_bytes().splitlines()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UsageError(f"'{path}' cannot be read: {error.strerror}.") from None


def _row(line: bytes) -> Json | None:
    row = _object_with(line, _ROW_KEYS)
    return row if row and isinstance(row["step"], int) else None


def _is_torn(line: bytes) -> bool:
    """Whether it is the start of a row. After a power cut, the rest may be zeros."""
    return _ROW_START.startswith(line.rstrip(b"\0")[: len(_ROW_START)]) and _object_with(line, set()) is None


def _object_with(text: bytes, keys: set[str]) -> Json | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and keys <= value.keys() else None


def _replace(path: Path, content: bytes) -> None:
    unfinished = path.with_name(f".{path.name}.partial")
    with _writing(path):
        with unfinished.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"'{path}' cannot be written: {error.strerror}.") from None


def say(text: str) -> None:
    if get_rank() == 0:
        print(text, flush=True)


class MetricsProcessor(contextlib.ExitStack):
    """Every rank makes one and gets the same rows, but only rank 0 writes."""

    def __init__(self, config: Config, steps_done: int, has_steps: bool, peak_flops: float | None) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self._config, self._peak_flops = config, peak_flops
        self._files: RunFiles | None = None
        self._viewers: list[Callable[[Row], None]] = []
        try:
            ObjectCollectives("opening the run's files").on_first(lambda: self._open(steps_done, has_steps))
        except ValueError as error:
            self.close()
            raise UsageError(str(error)) from None
        self._tokens, self._flops, self._seconds = 0, 0, 0.0

    def count(self, row: Row, started: float) -> None:
        """Only the steps' own time counts towards the speed: not that of saves or evaluation."""
        self._tokens += row["tokens"]
        self._flops += row["flops"]
        self._seconds += time.perf_counter() - started

    def log(self, row: Row, *, durably: bool) -> None:
        row = {**row, "tokens_per_s": self._tokens / self._seconds, "flops_per_s": self._flops / self._seconds}
        if self._peak_flops:
            row["mfu"] = row["flops_per_s"] / self._peak_flops
        self.rows.append(row)
        self._tokens, self._flops, self._seconds = 0, 0, 0.0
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
            if train.logging.wandb:  # first: it may refuse, and it prints
                send = self.enter_context(log_to_wandb(self._config, steps_done))
                self._viewers.append(lambda row: send(row["step"], _scalars(row)))
            self._files.rewind(steps_done)
            self._viewers.append(self.enter_context(show_progress(steps_done, train.max_steps)))
            if train.logging.tensorboard:
                self._viewers.append(self.enter_context(write_events(train.checkpoint.folder, steps_done)))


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
