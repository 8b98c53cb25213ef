"""Collectives on two ranks of one host, against MPICH and torch.distributed's gloo.

MPICH is optional (`pip install mpich mpi4py`). It needs its own launcher, so here all contenders share the processes
that it starts, and take turns in them.
"""

import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hyper_parallel as hp
from benchmarks.harness import Table, verdict
from hyper_parallel.platform.common.host_group import HostGroup
from hyper_parallel.runtime.launcher import rank_environments
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport import shmem
from tests.harness.pool import ROOT, clean_environment

KINDS = ("all-gather", "reduce-scatter", "all-reduce")
# The whole tensor's bytes, the calls in a turn, and the most time allowed as a multiple of MPICH's.
SIZES = {"4 KiB": (4 << 10, 200, 3.0), "1 MiB": (1 << 20, 20, 1.5), "64 MiB": (64 << 20, 2, 1.25)}

Call = Callable[[], Any]


def ours(kind: str, whole: np.ndarray, group: Any = None) -> Call:
    platform = hp.get_platform()
    group, half = group or platform.comm.group(None, "cpu"), whole.size // 2
    tensors = [platform.memory.host_tensor(whole[:half] if kind == "all-gather" else whole)]
    if kind == "all-gather":
        return lambda: group.all_gather(tensors, [(2 * half,)], "gathering")()[0]
    if kind == "reduce-scatter":
        return lambda: group.reduce_scatter(tensors, [(half,)], "scattering")()[0]
    return lambda: group.all_reduce(tensors, "reducing")()[0]


def portable(kind: str, whole: np.ndarray) -> Call:
    platform = hp.get_platform()
    return ours(kind, whole, HostGroup(current_world(), (0, 1), "portable", platform.memory, platform.ops, Counter()))


def mpich(kind: str, whole: np.ndarray) -> Call:
    from mpi4py.MPI import COMM_WORLD as world

    source, target = buffers(kind, whole)
    call = dict(zip(KINDS, (world.Allgather, world.Reduce_scatter_block, world.Allreduce)))[kind]
    return lambda: call(source, target) or target


def gloo(kind: str, whole: np.ndarray) -> Call:
    import torch
    import torch.distributed as dist

    source, target = map(torch.from_numpy, buffers(kind, whole))
    if kind == "all-reduce":
        return lambda: dist.all_reduce(target.copy_(source)) or target
    call = dist.all_gather_single if kind == "all-gather" else dist.reduce_scatter_single
    return lambda: call(target, source) or target


def buffers(kind: str, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    half = whole.size // 2
    source = whole[:half] if kind == "all-gather" else whole
    return source, np.zeros(half if kind == "reduce-scatter" else whole.size, whole.dtype)


def take_turns(calls: dict[str, Call], count: int, seconds: float) -> dict[str, list[float]]:
    """The mean time of a call in each turn, on the slower rank."""
    platform = hp.get_platform()
    group, turns = platform.comm.group(None, "cpu"), {name: [] for name in calls}

    def slowest(value: float) -> float:
        own = platform.memory.from_numpy(np.array([value]), "cpu")
        return float(platform.memory.to_numpy(group.all_reduce([own], "comparing", "max")()[0])[0])

    began, turn = time.monotonic(), 0
    while turn < 3 or slowest(time.monotonic() - began) < seconds:
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            call, repeats = calls[name], max(1, count // 10) if name == "gloo" else count
            call()  # brings the ranks into step
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            turns[name].append(slowest((time.perf_counter() - start) / repeats))
        turn += 1
    return turns


def on_each_rank(folder: Path, seconds: float) -> None:
    contenders = {"ours": ours}
    if "PMI_RANK" in os.environ:
        os.environ.update(RANK=os.environ["PMI_RANK"], LOCAL_RANK=os.environ["PMI_RANK"])
        contenders["mpich"] = mpich
    platform, rank, results = hp.get_platform(), hp.get_rank(), {}
    if platform.name == "torch":
        import torch.distributed as dist

        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
        contenders |= {"portable": portable, "gloo": gloo}
    for size, (nbytes, count, _) in SIZES.items():
        values = (np.arange(nbytes // 4) % 1021).astype(np.float32)
        halves = np.split(values, 2)
        answers = (np.concatenate([halves[0], halves[0] + 1]), 2 * halves[rank] + 1, 2 * values + 1)
        for kind, answer in zip(KINDS, answers):
            calls = {name: build(kind, values + rank) for name, build in contenders.items()}
            for name, call in calls.items():
                result = [call() for _ in range(3)][-1]  # the first calls also page their buffers in
                assert np.array_equal(result if name == "mpich" else platform.memory.to_numpy(result), answer), name
            results[f"{kind} {size}"] = take_turns(calls, count, seconds / 9)
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(results))


def measure(backend: str, seconds: float) -> dict[str, dict[str, list[float]]]:
    mpiexec = shutil.which("mpiexec.gforker", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    launcher = [sys.executable, "-m", "hyper_parallel", "run", "--nproc=2"]
    environment = clean_environment(HYPER_PARALLEL_PLATFORM=backend)
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    if mpiexec and importlib.util.find_spec("mpi4py"):
        launcher = [mpiexec, "-n", "2", sys.executable]
        on_this_host = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
        environment = rank_environments(2, environment)[0] | on_this_host
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*launcher, "-m", __name__, folder, str(seconds)], env=environment, cwd=folder, check=True)
        return json.loads(Path(folder, "results.json").read_text())


def run(seconds: float) -> list[Table]:
    shmem.open_library()  # or the figures would be those of the portable code
    on_torch, on_mindspore, rows = measure("torch", seconds), measure("mindspore", seconds / 2), []
    for size, (_, _, target) in SIZES.items():
        for kind in KINDS:
            both = on_torch[f"{kind} {size}"], on_mindspore[f"{kind} {size}"]
            times = [both[0]["ours"], both[1]["ours"], both[0]["portable"], both[0].get("mpich"), both[0]["gloo"]]
            ratios = [
                verdict(statistics.median(np.divide(turns["ours"], turns["mpich"])), at_most=target)
                for turns in both
                if "mpich" in turns
            ]
            micros = [1e6 * statistics.median(turns) if turns else "not installed" for turns in times]
            rows.append([size, kind, *micros, *(ratios or ["", ""])])
    header = ["Whole", "Collective", "torch", "MindSpore", "torch, no `shmem`", "MPICH", "gloo"]
    header += ["torch / MPICH", "MindSpore / MPICH"]
    caption = (
        "Microseconds a call, in float32. Ours take and return new framework tensors over shared memory, with the "
        "divergence check on, and with the C library `shmem` but for one column. MPICH (through mpi4py) and "
        "torch.distributed's gloo write into buffers made beforehand."
    )
    return [Table("Collectives on two ranks", header, rows, caption)]


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]), float(sys.argv[2]))
