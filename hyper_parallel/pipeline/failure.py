"""Stops all ranks when one fails in the middle of a step, where the others would wait for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from hyper_parallel.errors import CommunicationError
from hyper_parallel.runtime.process_group import current_world

_MOST_LETTERS = 2000


class PipelineError(RuntimeError):
    """A stage raised. Its own exception is the `__cause__`; the other ranks get this text as a CommunicationError."""

    stage: int
    microbatch: int


@contextlib.contextmanager
def stopping_all_ranks() -> Iterator[None]:
    try:
        yield
    except CommunicationError:
        raise
    except BaseException as error:
        world = current_world()
        text = str(error) if isinstance(error, PipelineError) else f"{type(error).__name__}: {error}"
        world.fail(f"rank {world.rank} stopped the pipeline. {text[:_MOST_LETTERS]}")
        raise
