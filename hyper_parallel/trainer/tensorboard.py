"""Shows a run's metrics in TensorBoard."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def write_events(folder: Path, steps_done: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields the function that writes a row. TensorBoard hides what an earlier run wrote after `steps_done`."""
    library = importlib.import_module("tensorboardX")
    with library.SummaryWriter(
        str(folder.absolute() / "tensorboard"), purge_step=steps_done + 1, flush_secs=10
    ) as writer:

        def write(row: dict[str, Any]) -> None:
            for key, value in row.items():
                if key != "step" and not isinstance(value, list) and math.isfinite(value):
                    writer.add_scalar(key, float(value), row["step"])

        yield write
