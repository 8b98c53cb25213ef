"""Counts the steps and the time that crashes have cost a run. Only rank 0 does."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, ValidationError

RUNNING = "running.json"
_SIZE, _MOST_SAVES = 512, 8  # one sector, so that a crash leaves the old text or the new


class Lost(BaseModel):
    interruptions: NonNegativeInt = 0
    steps: NonNegativeInt = 0  # that had been taken, and were taken again
    seconds: NonNegativeFloat = 0.0  # from the end of the step that was saved until training went on from it

    def __str__(self) -> str:
        return f"{self.steps:,} step{'s' * (self.steps != 1)} and {self.seconds:,.1f} s"

    def __add__(self, other: Lost) -> Lost:
        return Lost(
            interruptions=self.interruptions + other.interruptions,
            steps=self.steps + other.steps,
            seconds=round(self.seconds + other.seconds, 2),
        )


class _Running(BaseModel):
    """It lies in the folder from a run's start until its orderly end."""

    version: Literal[1] = 1
    lost: Lost
    step: NonNegativeInt  # the last that has ended
    times: dict[int, float]  # by the wall clock: of the steps that a restart may go on from
    has_saved: bool = False  # it resumed, or a save has finished. `times` also has those that only began


class _Ended(BaseModel):
    """The part of run.json that matters here."""

    lost: Lost = Lost()
    steps: NonNegativeInt


def shows_a_save(folder: Path) -> bool:
    """Whether the run that was interrupted there had resumed, or had finished a save."""
    try:
        return _Running.model_validate_json((folder / RUNNING).read_bytes()).has_saved
    except (OSError, ValidationError):
        return False


class Interruptions:
    """It is only a report, so a file that cannot be read or written stops nothing."""

    def __init__(self, folder: Path, summary: Path, steps_done: int) -> None:
        self._path, now = folder / RUNNING, round(time.time(), 2)
        self._descriptor: int | None = None
        self.latest, before = Lost(), Lost()
        with contextlib.suppress(OSError, ValidationError):
            if steps_done:  # else it is from a run whose checkpoints the user has removed
                ended = _Ended.model_validate_json(summary.read_bytes())
                before, self.latest = ended.lost, Lost(steps=max(0, ended.steps - steps_done))
        self._is_ours = not os.path.lexists(self._path)
        with contextlib.suppress(OSError, ValidationError):
            self._is_ours = self._is_ours or not (text := self._path.read_bytes()).strip(b"\0")
            found = _Running.model_validate_json(b"" if self._is_ours else text)
            since = found.times.get(steps_done, min(found.times.values(), default=now))
            self.latest = Lost(interruptions=1, steps=max(0, found.step - steps_done), seconds=max(0, now - since))
            before, self._is_ours = found.lost, True
        lost = before + self.latest
        self._running = _Running(lost=lost, step=steps_done, times={steps_done: now}, has_saved=steps_done > 0)

    @property
    def total(self) -> Lost:
        return self._running.lost

    def note(self, step: int, *, is_saved: bool = False) -> None:
        running = self._running
        running.step = step
        if is_saved:
            running.times = dict([*running.times.items(), (step, round(time.time(), 2))][-_MOST_SAVES:])
        with contextlib.suppress(OSError):
            if self._descriptor is None and self._is_ours:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            if self._descriptor is not None:
                os.pwrite(self._descriptor, running.model_dump_json().encode().ljust(_SIZE), 0)

    def note_finished_save(self) -> None:
        if not self._running.has_saved:
            self._running.has_saved = True
            self.note(self._running.step)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        with contextlib.suppress(OSError):
            if descriptor is not None:
                os.close(descriptor)

    def end_in_order(self) -> None:
        """Once run.json has the total."""
        self.close()
        with contextlib.suppress(OSError):
            if self._is_ours:
                self._path.unlink()
