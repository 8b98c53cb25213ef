"""What can go wrong with a checkpoint. Every rank raises the same error."""

from __future__ import annotations

from collections.abc import Collection

_MOST_LISTED = 40


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is unfinished, or its files are not as they were saved. An older one may still be whole."""


class CheckpointMismatchError(CheckpointError, ValueError):
    """A checkpoint is whole, but does not fit the model or the optimizer."""


def listed(items: Collection[str], separator: str = ", ", most: int = _MOST_LISTED) -> str:
    shown = separator.join(list(items)[:most])
    return shown + (f"{separator}and {len(items) - most} more" if len(items) > most else "")
