"""Rank 0's part of saving, pruning and resuming, on made-up checkpoints of many ranks. It starts none."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Table
from hyper_parallel.checkpoint import Checkpoint, prune_checkpoints
from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.checkpoint.manifest import MANIFEST, FileRecord, Manifest, shard_name, stage_manifest
from hyper_parallel.checkpoint.plan import SavePlan
from hyper_parallel.checkpoint.tensor_file import Outgoing, write_file

SIZES, TENSORS, WIDTHS, KEEP = (1024, 4096, 16384), 900, (1, 2, 3, 4, 5), 3


def made_up(root, ranks, tensors, times):
    """One more than is kept. Each rank holds one row of each tensor, so one file can stand for all shards."""
    cuts = {f"model/{number}": number % len(WIDTHS) for number in range(tensors)}
    table = {"tensors": {key: ["float32", cut] for key, cut in cuts.items()}, "shapes": [[ranks, n] for n in WIDTHS]}
    table |= {"buffers": [], "aliases": {}, "groups": [], "optimizer": {}}
    boxes = [(0, [[[rank, 0], [rank + 1, n]] for n in WIDTHS]) for rank in range(ranks)]
    plan = timed(times, "plan a save", lambda: SavePlan([table], boxes))
    rows = {key: np.zeros((1, WIDTHS[cut]), np.float32) for key, cut in cuts.items()}
    outgoing = [Outgoing(key, "float32", row.shape, lambda row=row: [row]) for key, row in rows.items()]
    for step in range(KEEP + 1):
        (folder := root / f"step-{step}").mkdir()
        names = [shard_name(save_id := f"{step:032x}", rank) for rank in range(ranks)]
        size, crc = write_file(folder / names[0], outgoing, {"save_id": save_id}, checksums=True)
        for name in names[1:]:
            os.link(folder / names[0], folder / name)

        def commit(folder=folder, names=names, save_id=save_id, size=size, crc=crc):
            plan.check_replicas([{}] * ranks)
            manifest = Manifest.model_construct(
                **{"save_id": save_id, "created": "", "platform": "torch", "extra": None, "schedulers": []},
                **{key: getattr(plan, key) for key in ("groups", "optimizer", "aliases", "tensors", "partitions")},
                files=[FileRecord(name=name, size=size, header_crc32=crc) for name in names],
            )
            stage_manifest(folder, manifest).rename(folder / MANIFEST)

        timed(times, "commit", commit)
    return folder, rows


def resume(folder, ranks, rows):
    (checkpoint := Checkpoint(folder)).verify(part=0, parts=ranks)
    checkpoint = Checkpoint(folder)
    for key, row in rows.items():
        checkpoint.verify_box(key, Box.whole(row.shape))
        checkpoint.read(key, Box.whole(row.shape), row)


def timed(times, name, work):
    start, result = time.perf_counter(), work()
    times[name] = time.perf_counter() - start
    return result


def measure(ranks):
    with tempfile.TemporaryDirectory() as name:
        newest, rows = made_up(Path(name), ranks, TENSORS, times := {})
        removed = timed(times, "prune, in a thread", lambda: prune_checkpoints(name, KEEP, newest=newest))
        assert [path.name for path in removed] == ["step-0"]
        timed(times, "check and load its part", lambda: resume(newest, ranks, rows))
    return times


def run(seconds):
    columns = list(map(measure, SIZES))
    rows = [[step, *(1e3 * column[step] for column in columns)] for step in columns[0]]
    caption = (
        f"Rank 0's own work, in ms, on made-up checkpoints of {TENSORS} tensors in the temporary folder, of which "
        f"{KEEP} are kept. The messages between the ranks are not in it."
    )
    return [Table("Checkpoints of many ranks", ["", *(f"{size:,} ranks" for size in SIZES)], rows, caption)]
