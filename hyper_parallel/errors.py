"""The errors that all ranks raise alike, and the one for a mistake on the command line."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

_MOST_LISTED = 40


class UsageError(ValueError):
    """Bad input to a command. It is shown as one line, with no traceback."""


@contextlib.contextmanager
def as_usage_error(prefix: str, *others: type[Exception]) -> Iterator[None]:
    """For library calls on what the user named: their complaints become one line."""
    kinds: tuple[type[Exception], ...] = (ValueError, OSError, ImportError, *others)
    try:
        yield
    except UsageError:
        raise
    except kinds as error:
        raise UsageError(prefix + " ".join(str(error).split())) from None


class CommunicationError(RuntimeError):
    """Ranks can no longer talk: a peer has gone, or a wait ran out of time."""


class RankDivergenceError(CommunicationError):
    """Ranks that must run the same collectives in the same order did not."""


class RankTimeoutError(CommunicationError, TimeoutError):
    """A rank waited for others longer than the process group's timeout."""


class RankFailedError(RuntimeError):
    """A rank that `spawn` started has failed. The message holds its traceback."""

    rank: int
    exit_status: int


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is unfinished, or its files are not as they were saved. An older one may still be whole."""


class CheckpointMismatchError(CheckpointError, ValueError):
    """A checkpoint is whole, but does not fit the model or the optimizer."""


def listed(items: Collection[str], separator: str = ", ", most: int = _MOST_LISTED) -> str:
    shown = separator.join(list(items)[:most])
    return shown + (f"{separator.rstrip(', ')} and {len(items) - most} more" if len(items) > most else "")
