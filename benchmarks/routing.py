"""What the multicore kernels gain in taking tokens to their experts and back. It compiles a library of its own."""

import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hyper_parallel as hp
from benchmarks.harness import Contender, Table, compare
from hyper_parallel import custom_ops, native
from tests.harness.pool import ROOT

TOKENS, WIDTH, EXPERTS, TOP_K = 2048, 768, 8, 2
THREADS = (1, 2)


def build(threads: int, folder: Path | None) -> Callable[[], Any]:
    platform, random = hp.get_platform(), np.random.default_rng(0)
    ops, memory, autograd = platform.ops, platform.memory, platform.autograd
    if platform.name == "torch":
        __import__("torch").set_num_threads(threads)
    assert ops.host_threads == threads
    custom_ops.unload()
    if folder:
        native.FOLDER = folder
        custom_ops.load("multicore")
    order, inverse, _ = ops.group_by(memory.from_numpy(random.integers(EXPERTS, size=TOKENS * TOP_K), "cpu"), EXPERTS)
    shapes = (TOKENS, WIDTH), (TOKENS, TOP_K), (TOKENS, WIDTH)
    *inputs, grad = (memory.from_numpy(random.random(shape, np.float32), "cpu") for shape in shapes)
    tokens, weights = map(platform.modules.new_parameter, inputs)

    def step() -> float:
        with autograd.record():
            mixed = ops.unpermute_tokens(ops.permute_tokens(tokens, order, inverse, TOP_K), weights, order, inverse)
        autograd.backward([mixed], [grad], tokens, [weights])
        if platform.name == "torch":
            tokens.grad = weights.grad = None
        return float(memory.host_array(mixed)[::1001].sum())

    return step


def run(seconds: float) -> list[Table]:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        library = Path(name, native.path_of("multicore").name)
        subprocess.run(["bash", ROOT / "csrc" / "compile.sh", library, "multicore"], check=True)
        for backend in ("torch", "mindspore"):
            for threads in THREADS:
                env = {"OMP_NUM_THREADS": str(threads)}
                contenders = {str(f): Contender(build, (threads, f), backend, 1, env) for f in (None, library.parent)}
                portable, ours = compare(contenders, seconds / 4).values()
                assert ours.loss and portable.loss and abs(ours.loss - portable.loss) < 1e-4 * portable.loss
                rows.append([backend, threads, portable.ms, ours.ms, ours.speed_over(portable)])
    caption = (
        f"`permute_tokens` and `unpermute_tokens`, forward and backward, on one rank: {TOKENS:,} tokens of width "
        f"{WIDTH} in float32, each for {TOP_K} of {EXPERTS} experts."
    )
    header = ["Backend", "Threads", "Portable ops, ms", "`multicore`, ms", "Speed"]
    return [Table("Tokens to their experts and back", header, rows, caption)]
