"""Scripts under the real torchrun and msrun, and the frameworks under our launcher."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world
from tests.harness.pool import clean_environment

SCRIPT = """
import sys, numpy, hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world
{prelude}
platform = hp.get_platform()
own = platform.memory.from_numpy(numpy.array([hp.get_rank() + 1.0]), "cpu")
(total,) = platform.comm.group(None, "cpu").all_reduce([own], "summing")()
with open(f"result{{hp.get_rank()}}", "x") as file:
    print(current_world().transport_name, float(total), "torch" in sys.modules, file=file)
"""
TORCH_GROUP = "import torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier()"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def launcher_words(name):
    port, folder = free_port(), Path(sys.executable).parent
    return {
        "ours": [sys.executable, "-m", "hyper_parallel", "run", "--nproc=2"],
        "torchrun": [folder / "torchrun", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"],
        "msrun": [folder / "msrun", "--worker_num=2", "--local_worker_num=2", f"--master_port={port}", "--join=True"],
    }[name]


@pytest.mark.parametrize(
    ("backend", "launcher", "prelude"),
    [("torch", "torchrun", ""), ("torch", "ours", TORCH_GROUP), ("mindspore", "msrun", "")],
    ids=["torchrun", "torch.distributed", "msrun"],
)
def test_two_ranks_share_memory(tmp_path, backend, launcher, prelude):
    (tmp_path / "script.py").write_text(SCRIPT.format(prelude=prelude))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # msrun starts `python`
    environment = clean_environment(HYPER_PARALLEL_PLATFORM=backend, PATH=path, HYPER_PARALLEL_TIMEOUT="120")
    job = subprocess.run(
        [*launcher_words(launcher), "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert job.returncode == 0, job.stdout + job.stderr
    results = [file.read_text() for file in sorted(tmp_path.glob("result*"))]
    assert results == [f"shm 3.0 {backend == 'torch'}\n"] * 2


@pytest.mark.parametrize(("backend", "disabled"), [("torch", "0"), ("torch", "1")])
def test_an_elastic_torchrun_that_would_strand_a_late_host_is_named(tmp_path, backend, disabled):
    (tmp_path / "script.py").write_text("import hyper_parallel as hp; hp.barrier()")
    words = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "1:2", "--local-addr=127.0.0.1"]
    words += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-conf=last_call_timeout=1"]
    environment = clean_environment(HYPER_PARALLEL_PLATFORM=backend, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=disabled)
    job = subprocess.run([*words, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert ("Export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in job.stderr) == (disabled == "0")


def adopt(path):
    import torch
    import torch.distributed as dist

    rank = 1 - int(os.environ.pop("RANK"))  # the group, not the environment, must decide
    del os.environ["WORLD_SIZE"]
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    platform = hp.get_platform()
    for _ in range(2):
        own = platform.memory.from_numpy(np.array([rank]), "cpu")
        (ranks,) = platform.comm.group(None, "cpu").all_gather([own], [(2,)], "gathering")()
        assert (hp.get_rank(), ranks.tolist(), current_world().transport_name) == (rank, [0, 1], "shm")
        hp.destroy_process_group()
    one = torch.ones(1)
    dist.all_reduce(one)
    return float(one)


@pytest.mark.parametrize(("backend",), [("torch",)])
def test_a_torch_distributed_group_is_adopted_and_left_running(pool, tmp_path, backend):
    ranks = pool.fresh(backend, 2, GLOO_SOCKET_IFNAME="lo")
    try:
        assert ranks.run(adopt, tmp_path / "store") == [2, 2]
    finally:
        ranks.close()


@pytest.mark.ranks(2, joined=False, backends=("mindspore",))
def test_mindspore_runs_ops_at_once_and_leaves_the_script_its_say(platform):
    import mindspore

    mindspore.device_context.cpu.op_tuning.threads_num(1)
    with pytest.raises(RuntimeError, match="repeatedly"):
        mindspore.device_context.cpu.op_tuning.threads_num(1)
    assert float(mindspore.Tensor(1.0) + 1) == 2
    threads = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    assert "frontend_queue" not in threads


@pytest.mark.ranks(1, backends=("mindspore",))
def test_mindspore_on_one_thread_has_no_kernel_thread_to_spin(platform):
    import mindspore

    square = mindspore.Tensor([[1.0] * 256] * 256)
    assert float(mindspore.ops.dense(square, square).sum()) == 256**3
    threads = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    assert [name for name in threads if name.startswith(("ActorThread", "KernelThread"))] == ["ActorThread_0"]
