"""Tries a framework on two ranks for `doctor`. They are processes of their own, which may crash or hang."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parallel import custom_ops, runtime
from hyper_parallel.errors import CommunicationError
from hyper_parallel.platform import get_platform
from hyper_parallel.runtime.launcher import rank_environments
from hyper_parallel.transport.access import INTERFACE, SECRET, SECRET_FILE
from hyper_parallel.transport.world import HOST_TRANSPORTS

SECONDS = 180.0
_JOB_SETTINGS: tuple[str, ...] = (
    "HYPER_PARALLEL_TRANSPORT",
    "HYPER_PARALLEL_TIMEOUT",
    "HYPER_PARALLEL_TRACE",
    "MS_ROLE",
)
_JOB_SETTINGS += (INTERFACE, SECRET, SECRET_FILE)
_LIBRARIES = {"cuda": "NCCL", "npu": "HCCL"}


class Finding(NamedTuple):
    status: str  # ok, absent, warning or problem
    subject: str
    detail: str
    fix: str = ""


def try_framework(name: str, version: str) -> Iterator[Finding]:
    base = {key: value for key, value in os.environ.items() if key not in _JOB_SETTINGS}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        trouble = _run_ranks([name, version, scratch], {**base, "HYPER_PARALLEL_PLATFORM": name}, folder)
        lines = (folder / "findings").read_text().splitlines() if (folder / "findings").exists() else []
    yield from (Finding(*json.loads(line)) for line in lines)
    if trouble:
        fix = f"Reinstall it. `python -c 'import {name}'` shows the whole error." if not lines else ""
        yield Finding("problem", name, f"{'a trial on two ranks' if lines else 'its first op'} failed: {trouble}", fix)


def _run_ranks(arguments: list[str], base: dict[str, str], folder: Path) -> str:
    """What went wrong first, if anything did."""
    with contextlib.ExitStack() as stack:
        ranks = {}
        for rank, environment in enumerate(rank_environments(2, base)):
            log, command = folder / f"{rank}.log", [sys.executable, "-m", __name__, *arguments]
            with log.open("w") as file:
                ranks[log] = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=file)
            stack.enter_context(ranks[log])
            stack.callback(ranks[log].kill)
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            for log, process in ranks.items():
                if status := process.poll():
                    lines = log.read_text(errors="replace").strip().splitlines() or [f"exit status {status}"]
                    return f"it crashed ({signal.strsignal(-status)})" if status < 0 else lines[-1]
            if all(process.returncode == 0 for process in ranks.values()):
                return ""
            time.sleep(0.05)
    return f"it did not end in {SECONDS:g} s"


def _on_a_rank(name: str, version: str) -> Iterator[Finding]:
    platform = get_platform(name)
    two = platform.memory.from_numpy(np.ones(3, np.float32), "cpu") * 2.0
    if platform.memory.to_numpy(two).tolist() != [2] * 3:
        raise ArithmeticError(f"1 * 2 gave {two}")
    yield Finding("ok", name, version or "of unknown version")
    devices = platform.device.available()
    found = [f"{kind} (over {_LIBRARIES[kind]}, not tried)" if kind in _LIBRARIES else kind for kind in devices]
    yield Finding("ok", f"{name} devices", ", ".join(found))
    yield from _extensions(f"{name} extensions")
    for transport in HOST_TRANSPORTS:
        yield _transport(f"{name} over {transport}", transport)


def _extensions(subject: str) -> Iterator[Finding]:
    with warnings.catch_warnings(record=True) as failures:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            loaded = custom_ops.enable_if_available()
        except (custom_ops.ExtensionError, ValueError) as error:
            yield Finding("problem", subject, str(error))
            return
    yield from (Finding("warning", subject, str(w.message)) for w in failures if w.category is RuntimeWarning)
    found = "; ".join(f"{name} ({', '.join(ops) or 'no kernel is faster'})" for name, ops in loaded.items())
    yield Finding("ok", subject, found) if loaded else Finding("absent", subject, "none, so the portable ops are used")


def _transport(subject: str, transport: str) -> Finding:
    if transport == "gloo" and not importlib.util.find_spec("torch"):
        return Finding("absent", subject, "it comes with torch, and only jobs on several hosts need it")
    platform = get_platform()
    try:
        runtime.init_process_group(transport, timeout=SECONDS / 2)
        own = platform.memory.from_numpy(np.array([runtime.get_rank() + 1]), "cpu")
        (total,) = platform.comm.group(None, "cpu").all_reduce([own], "summing")()
        if platform.memory.to_numpy(total).tolist() != [3]:
            return Finding("problem", subject, f"1 + 2 gave {total}")
    except (CommunicationError, MemoryError) as error:
        return Finding("warning", subject, str(error))
    finally:
        runtime.destroy_process_group()
    return Finding("ok", subject, "two ranks agree on a sum")


if __name__ == "__main__":
    for each in _on_a_rank(*sys.argv[1:3]):
        if os.environ["RANK"] == "0":
            with Path(sys.argv[3], "findings").open("a") as findings:
                print(json.dumps(each), file=findings)
