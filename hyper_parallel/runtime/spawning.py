"""Runs a function on several ranks of this host."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from hyper_parallel.errors import RankFailedError
from hyper_parallel.runtime import reports
from hyper_parallel.runtime.launcher import rank_environments
from hyper_parallel.runtime.process_group import destroy_process_group
from hyper_parallel.runtime.supervisor import Rank, Supervisor

R = TypeVar("R")


def spawn(fn: Callable[..., R], args: Sequence[Any] = (), nprocs: int = 1) -> list[R]:
    """Call `fn(rank, *args)` in `nprocs` new processes that form one job, and return their results by rank.

    Each process imports the caller's script afresh, so `fn` must be defined at the top level of a module, and the
    call must stand under `if __name__ == "__main__":`. If a rank fails, all stop and `RankFailedError` is raised.
    """
    _check_importable(fn)
    environments = rank_environments(nprocs, os.environ)
    with Supervisor() as supervisor:
        for environment in environments:
            _start(supervisor, fn, tuple(args), environment)
        culprit = supervisor.wait()
    if supervisor.stopped_by:
        signal.raise_signal(supervisor.stopped_by)  # now it is the caller's turn
    for rank in [culprit] if culprit else supervisor.ranks:
        if rank.failure or rank.status:
            raise _error_for(rank)
    return [pickle.loads(rank.result or pickle.dumps(None)) for rank in supervisor.ranks]


def _check_importable(fn: Callable[..., object]) -> None:
    if not callable(fn):
        raise TypeError(f"spawn needs a function to call on each rank, not {type(fn).__name__}.")
    in_no_file = getattr(fn, "__module__", "") == "__main__" and not hasattr(sys.modules["__main__"], "__file__")
    if in_no_file or "<" in getattr(fn, "__qualname__", ""):
        raise TypeError(f"New processes cannot import {fn!r}. Define it at the top level of a file.")


def _start(
    supervisor: Supervisor, fn: Callable[..., object], args: tuple[object, ...], environment: Mapping[str, str]
) -> None:
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(
        target=_run_rank, args=(fn, len(supervisor.ranks), args, writer)
    )
    with writer, _environment(environment):  # libraries read their thread counts as they are imported
        process.start()
    assert process.pid
    supervisor.add(process.pid, lambda: process.exitcode, reader)


def _run_rank(fn: Callable[..., object], rank: int, args: tuple[object, ...], pipe: Connection) -> None:
    os.setpgrp()
    reports.use_pipe(pipe)
    try:
        # Plain pickle: multiprocessing's own would share a tensor's memory with a process that is about to end.
        result = pickle.dumps(fn(rank, *args))
        destroy_process_group()
    except SystemExit as stop:
        if not stop.code:
            destroy_process_group()
        raise
    except BaseException as error:
        reports.report_failure(error)
        destroy_process_group()
        sys.exit(1)
    pipe.send(result)


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name, value in values.items() if os.environ.get(name) != value}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _error_for(rank: Rank) -> RankFailedError:
    text = rank.failure.text if rank.failure else ""
    error = RankFailedError(rank.describe_end() + (f":\n\n{text.rstrip()}" if text else "."))
    error.rank, error.exit_status = rank.number, rank.failure.status if rank.failure else rank.status or 1
    return error
