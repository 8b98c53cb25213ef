"""Python values between rank 0 and the other ranks of this job, which run the same code."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from hyper_parallel.platform import get_platform
from hyper_parallel.platform.common.collectives import ranges_of
from hyper_parallel.runtime import get_rank, get_world_size

R = TypeVar("R")


def from_first(work: Callable[[], R]) -> R:
    """The result of work that only rank 0 does. If it raises, all ranks do."""
    size = get_world_size()
    if get_rank():
        error, result = _deal([b""] * size)[0]
        if error:
            raise error
        return cast(R, result)
    try:
        result = work()
        message = pickle.dumps((None, result))
    except Exception as error:
        kind = type(error) if type(error) in (TypeError, ValueError) else RuntimeError
        _deal([pickle.dumps((kind(f"On rank 0: {type(error).__name__}: {error}"), None))] * size)
        raise
    _deal([b"", *[message] * (size - 1)])
    return result


def to_first(value: R) -> list[R]:
    """Every rank's value on rank 0, and nothing on the others."""
    return _deal([pickle.dumps(value), *[b""] * (get_world_size() - 1)])


def _deal(messages: Sequence[bytes]) -> list[Any]:
    """Send each rank its message, and return what those that are not empty hold."""
    memory, group = get_platform().memory, get_platform().comm.group(None, "cpu", "verify")
    doing, ones, sent = "handing round what verify has seen", [1] * group.size, list(map(len, messages))
    received = memory.to_numpy(group.all_to_all(memory.from_numpy(np.array(sent), "cpu"), ones, ones, doing)()[0])
    # One byte more for each, so that no tensor is empty.
    joined = memory.from_numpy(np.frombuffer(b"".join(message + b"." for message in messages), np.uint8), "cpu")
    lengths = (received + 1).tolist()
    data = memory.to_numpy(group.all_to_all(joined, [n + 1 for n in sent], lengths, doing)()[0])
    return [pickle.loads(data[run.start : run.stop - 1].data) for run in ranges_of(lengths) if len(run) > 1]
