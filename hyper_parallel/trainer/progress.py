"""What the user sees: a bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def show_progress(steps_done: int, max_steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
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


def _figures(row: dict[str, Any]) -> str:
    text = "loss {loss:.4f}  grad_norm {grad_norm:.3f}  lr {lr:.2e}  {tokens_per_s:,.0f} tok/s".format(**row)
    if "eval_loss" in row:
        text += f"  eval_loss {row['eval_loss']:.4f}"
    if row.get("skipped"):
        text += "  skipped: " + ("float16 overflow" if "loss_scale" in row else "not finite")
    return text
