"""Saves a run's checkpoints, and removes the old ones once a newer one is whole."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

from hyper_parallel.checkpoint import PendingSave, prune_checkpoints, save_checkpoint
from hyper_parallel.optim import AdamW
from hyper_parallel.platform.api import Module
from hyper_parallel.runtime import get_rank
from hyper_parallel.trainer.config import CheckpointConfig
from hyper_parallel.trainer.resume import PATTERN, Progress, checkpoint_name


class Saver:
    """All ranks call `save` and `settle` together."""

    def __init__(self, settings: CheckpointConfig, parts: Sequence[Module], optimizer: AdamW) -> None:
        self._settings, self._parts, self._optimizer = settings, parts, optimizer
        self._pending: PendingSave | None = None

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def is_due(self, step: int) -> bool:
        return self._settings.save_steps > 0 and step % self._settings.save_steps == 0

    def save(self, progress: Progress, *, wait: bool) -> None:
        self.settle()
        path, extra = self._settings.folder / checkpoint_name(progress.step), progress.model_dump(mode="json")
        background = self._settings.background and not wait
        self._pending = save_checkpoint(path, self._parts, self._optimizer, extra=extra, background=background)
        if self._pending is None:
            self._prune(path)

    def settle(self) -> None:
        """Wait for the save in the background, if there is one, and raise its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.wait()
            self._prune(pending.path)

    def _prune(self, newest: Path) -> None:
        if get_rank() == 0 and self._settings.keep_last:
            try:
                prune_checkpoints(newest.parent, self._settings.keep_last, PATTERN, newest=newest)
            except OSError as error:  # not worth the run
                warnings.warn(f"Could not remove an old checkpoint: {error}", stacklevel=2)
