"""`hyper-parallel plan` against the memory of real runs, and the work that must stay quick on 16,384 ranks."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import hyper_parallel as hp
from benchmarks.harness import GLOO, Table, grown_mib, mark_baseline, ranks, verdict
from hyper_parallel.checkpoint.plan import SavePlan
from hyper_parallel.planner.search import Cluster, best_layouts, estimate
from hyper_parallel.platform.common.collectives import chunk_ranges
from hyper_parallel.platform.common.group import GroupBase
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.trainer import Config, Trainer, load_config
from hyper_parallel.trainer.checks import fit_to_ranks
from hyper_parallel.trainer.memory.share import Share
from hyper_parallel.trainer.parallel_dims import ParallelDims

LARGE, WORLD = Path(__file__).parents[1] / "examples" / "llama3_405b.yaml", 16384
# Freed tensors go back to the system, so that the resident size is what is alive.
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}
_RECOMPUTE = "train.gradient_checkpointing.activation_checkpoint"
BASE = {
    "model": {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8, "vocab_size": 2048},
    "model.num_key_value_heads": 2,
    "data.max_seq_len": 512,
    "train": {"device": "cpu", "global_batch_size": 4, "micro_batch_size": 2},
}
_WIDE = {"model": {"hidden_size": 512, "intermediate_size": 1408}, "data.max_seq_len": 32}
RUNS: dict[str, tuple[int, str, dict[str, Any]]] = {
    "One rank": (1, "shm", {}),
    "dp_shard 2": (2, "shm", {}),
    "dp_shard 2, mostly weights": (2, "shm", _WIDE),
    "dp_shard 2, mostly weights, gloo": (2, "gloo", {**_WIDE, "train.micro_batch_size": 1}),
    "dp_shard 2, full recompute": (2, "gloo", {_RECOMPUTE: "full"}),
    "dp_shard 2, selective recompute": (2, "gloo", {_RECOMPUTE: "selective"}),
    "dp_shard 2, a budget of 200 MiB": (2, "gloo", {"train.gradient_checkpointing.memory_budget": "200MiB"}),
    "dp_shard 2, mostly weights, LoRA on 16 bits": (
        2,
        "gloo",
        {**_WIDE, "model.lora": {"r": 8, "base_dtype": "float16"}},
    ),
    "tp 2": (2, "gloo", {"train.accelerator.tp": 2}),
    "cp 2": (2, "gloo", {"train.accelerator.cp": 2}),
    "pp 2, 1F1B": (2, "gloo", {"train.accelerator.pp": 2, "train.micro_batch_size": 1}),
    "pp 2, GPipe": (2, "gloo", {"train.accelerator": {"pp": 2, "pp_schedule": "gpipe"}, "train.micro_batch_size": 1}),
    "pp 2, zero bubble, full recompute": (
        2,
        "gloo",
        {"train.accelerator": {"pp": 2, "pp_schedule": "zero_bubble"}, "train.micro_batch_size": 1, _RECOMPUTE: "full"},
    ),
    "ep 2": (
        2,
        "gloo",
        {"model": {"name": "moe", "num_experts": 4, "intermediate_size": 256}, "train.accelerator.ep": 2},
    ),
}


def peak_mib(config: Config) -> float:
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 256}
    Trainer(config.with_values({"model": small, "data.max_seq_len": 32}), resume=False).step()  # pages the code in
    hp.get_platform().ops.linear(
        *[hp.get_platform().memory.zeros((512, 512), "float32", "cpu")] * 2
    )  # and that for large products
    mark_baseline()
    trainer = Trainer(config, resume=False)
    for _ in range(2):  # the optimizer's state exists from the second on
        trainer.step()
    return grown_mib()


def memory() -> Table:
    rows = []
    for name, (world, transport, changes) in RUNS.items():
        config = fit_to_ranks(Config().with_values(BASE).with_values(changes), world)
        planned = estimate(config, Cluster(transport)).memory.peak / 2**20
        with ranks(world=world, env=RETURN_MEMORY | (GLOO if transport == "gloo" else {})) as job:
            measured = max(job.run(peak_mib, config))
        rows.append([name, planned, measured, verdict(100 * abs(planned / measured - 1), at_most=15)])
    caption = (
        "The trainer on torch, with eight layers. Measured is the largest growth of any rank's peak resident size over "
        "building the model and two steps, with a malloc that returns freed tensors to the system."
    )
    return Table("Planned memory", ["Run", "Planned, MiB", "Measured, MiB", "Error, %"], rows, caption)


class Silent(GroupBase):
    all_gather = reduce_scatter = all_reduce = broadcast = all_to_all = exchange = barrier = note = None


def build_meshes(config: Config) -> float:
    """In a world that only claims its size, and whose groups connect to nobody."""
    world, platform = current_world(), hp.get_platform()
    link = mock.Mock(group=lambda members, name: Silent(world, members, name, "cpu", platform.memory, platform.ops))
    with mock.patch.object(world, "size", WORLD):
        platform.comm.attach("cpu", link)
        return _seconds(lambda: ParallelDims(config.train))


def checkpoint_reports(config: Config) -> tuple[list[Any], list[Any]]:
    """What the ranks tell rank 0 before a save of the weights and both moments."""
    sizes, tables, reports = config.train.accelerator, [], []
    for stage in range(sizes.pp):
        units = Share(config, "nccl", stage).units
        parts = sorted({shape for unit in units for shape in unit.shapes})
        tensors = {
            f"{kind}/{stage}.{number}.{copy}.{index}": ["float32", parts.index(shape)]
            for kind, (number, unit) in itertools.product(("model", "first", "second"), enumerate(units))
            for copy, (index, shape) in itertools.product(range(unit.copies), enumerate(unit.shapes))
        }
        shapes = [[shape[0] * sizes.tp, *shape[1:]] for shape in parts]
        tables.append(
            {"tensors": tensors, "shapes": shapes, "buffers": [], "aliases": {}, "groups": [], "optimizer": {}}
        )
        runs = [chunk_ranges(shape[0], sizes.dp_shard) for shape in parts]
        for shard, column in itertools.product(range(sizes.dp_shard), range(sizes.tp)):
            boxes = [
                [[column * rows + own[shard].start, *[0] * len(rest)], [column * rows + own[shard].stop, *rest]]
                for (rows, *rest), own in zip(parts, runs)
            ]
            reports.append((stage, boxes))
    return tables, reports


def scale() -> Table:
    config = load_config(LARGE)
    fitted = fit_to_ranks(config.with_values({"train.device": "cpu"}), WORLD)
    with ranks(world=1) as job:
        (meshes,) = job.run(build_meshes, fitted)
    reports = checkpoint_reports(fitted)
    rows = [
        ["Estimate one layout", _seconds(lambda: estimate(fitted, Cluster()))],
        ["Search all layouts for 80 GiB", _seconds(lambda: best_layouts(config, WORLD, Cluster(), 80 << 30))],
        ["Build the trainer's meshes on one rank", meshes],
        ["Plan a checkpoint on rank 0", _seconds(lambda: SavePlan(*reports))],
    ]
    caption = (
        "Llama-3 405B with dp_shard 128, tp 8 and pp 16, simulated in one process. It times the library's own "
        "arithmetic: nothing is sent, and no communicator is started."
    )
    return Table("On 16,384 ranks", ["", "ms"], [[name, 1e3 * seconds] for name, seconds in rows], caption)


def run(seconds: float) -> list[Table]:
    return [memory(), scale()]


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
