"""Times contenders against each other. Linux only.

Each contender has rank processes of its own, so its allocator and memory are its own. They take turns, so that drift
of the machine hits all alike. A step's time is its slowest rank's, and a ratio is the median over the turns.
"""

import atexit
import contextlib
import functools
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import hyper_parallel as hp
from tests.harness.pool import Pool, Ranks

GLOO = {"HYPER_PARALLEL_TRANSPORT": "gloo"}
KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


@dataclass
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""  # the method

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        body = "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)
        return "\n\n".join(filter(None, (f"### {self.title}", self.caption, body))) + "\n"


def verdict(value: float, *, at_least: float | None = None, at_most: float | None = None) -> str:
    """A figure beside its target."""
    is_met = value >= at_least if at_least is not None else at_most is not None and value <= at_most
    target = f"≥ {at_least:g}" if at_least is not None else f"≤ {at_most:g}"
    return f"{value:.2f} ({target})" if is_met else f"**{value:.2f} ({target}: missed)**"


@dataclass
class Contender:
    """`build(*args)` is a module-level function. It runs on each rank and returns `step`, which may return a loss.

    On torch, `torch.distributed` is running over gloo by then.
    """

    build: Callable[..., Callable[[], Any]]
    args: tuple[Any, ...] = ()
    backend: str = "torch"
    world: int = 2
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Result:
    turns: list[float] = field(default_factory=list)  # the median step of each, in seconds
    processor: list[float] = field(default_factory=list)  # the same for the processor time of all threads of all ranks
    loss: float | None = None  # rank 0's last
    grown_mib: float = 0.0  # the largest peak of any rank, above its baseline
    joint_mib: float = 0.0  # the sum of those peaks, in which a page that ranks share counts once

    @property
    def ms(self) -> float:
        return 1e3 * statistics.median(self.turns)

    @property
    def processor_ms(self) -> float:
        return 1e3 * statistics.median(self.processor)

    def speed_over(self, other: "Result") -> float:
        return statistics.median(theirs / ours for ours, theirs in zip(self.turns, other.turns))


def compare(contenders: Mapping[str, Contender], seconds: float, steps: int = 2) -> dict[str, Result]:
    """Run all for `seconds` in total, `steps` at a turn. All take the same number of steps."""
    results = {name: Result() for name in contenders}
    with contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(ranks(c.backend, c.world, c.env)) for name, c in contenders.items()}
        for name, job in jobs.items():
            job.run(_build, contenders[name].build, contenders[name].args)
            job.run(_take_steps, 2)
        deadline, turn = time.monotonic() + seconds, 0
        while turn < 3 or time.monotonic() < deadline:
            for name in list(jobs)[:: -1 if turn % 2 else 1]:
                times, used, losses = zip(*jobs[name].run(_take_steps, steps))
                results[name].turns.append(statistics.median(map(max, zip(*times))))
                results[name].processor.append(statistics.median(map(sum, zip(*used))))
                results[name].loss = losses[0]
            turn += 1
        for name, job in jobs.items():
            results[name].grown_mib = max(job.run(grown_mib))
            results[name].joint_mib = sum(job.run(_own_share_mib))
    return results


@contextlib.contextmanager
def ranks(backend: str = "torch", world: int = 2, env: Mapping[str, str] | None = None) -> Iterator[Ranks]:
    """New ranks. Their `run(function, *args)` calls a module-level function on each, and returns the results."""
    env = {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(world), **(env or {})}
    at_start = {name: value for name, value in env.items() if name.startswith("MALLOC_")}
    with mock.patch.dict(os.environ, at_start):
        job = _pool(tuple(at_start.items())).fresh(backend, world, **env)
    with contextlib.closing(job), tempfile.TemporaryDirectory() as folder:
        job.run(_join, backend, f"{folder}/store")
        yield job


def status_mib(name: str) -> float:
    """A line of this process's /proc status, such as VmRSS."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:")) / 1024


def mark_baseline() -> None:
    """Count memory from here. A `build` calls it after it has paged its kernels in."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    _rank["baseline"], _rank["others' share"] = status_mib("VmRSS"), _others_share_mib()


def grown_mib() -> float:
    return status_mib("VmHWM") - _rank["baseline"]


def _own_share_mib() -> float:
    return grown_mib() - (_others_share_mib() - _rank["others' share"])


def _others_share_mib() -> float:
    """Of the shared memory that this rank has touched."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return status_mib("RssShmem") - next(int(line.split()[1]) for line in lines if line.startswith("Pss_Shmem")) / 1024


def _cell(value: object) -> str:
    return f"{value:,.{2 if abs(value) < 100 else 0}f}" if isinstance(value, float) else str(value)


@functools.cache
def _pool(start_environment: tuple[tuple[str, str], ...]) -> Pool:
    pool = Pool()
    atexit.register(pool.close)
    return pool


_rank: dict[str, Any] = {}


def _join(backend: str, store: str) -> None:
    warnings.simplefilter("ignore")
    hp.get_platform()
    _rank["barrier"] = hp.barrier
    if backend == "torch":
        import torch.distributed as dist

        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)
        _rank["barrier"] = dist.barrier
    mark_baseline()


def _build(build: Callable[..., Callable[[], Any]], args: tuple[Any, ...]) -> None:
    _rank["step"] = build(*args)


def _take_steps(count: int) -> tuple[list[float], list[float], float | None]:
    times, used, loss = [], [], None
    for _ in range(count):
        _rank["barrier"]()
        start, before = time.perf_counter(), time.process_time()
        loss = _rank["step"]()
        times.append(time.perf_counter() - start)
        used.append(time.process_time() - before)
    return times, used, None if loss is None else float(loss)
