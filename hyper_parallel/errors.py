"""The errors that ranks raise about each other, and the one for a mistake on the command line."""

import contextlib
from collections.abc import Iterator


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
