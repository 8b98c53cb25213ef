"""Seeded properties of boxes, partial reads and plans."""

import gc
import itertools
import json
import random
import sys

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.checkpoint import tensor_file
from hyper_parallel.checkpoint.boxes import Box, bands, tile_exactly
from hyper_parallel.checkpoint.plan import SavePlan
from hyper_parallel.checkpoint.tensor_file import Outgoing, TensorFile, write_file
from tests.checkpoint.support import assert_holds, build, flip


def random_box(generator, shape):
    runs = [sorted(generator.sample(range(length + 1), 2)) for length in shape]
    return Box(tuple(run[0] for run in runs), tuple(run[1] for run in runs))


def random_shape(generator):
    return tuple(generator.randint(1, 6) for _ in range(generator.randint(0, 4)))


def test_bands_follow_each_other():
    generator = random.Random(0)
    for _ in range(300):
        shape, most = random_shape(generator), generator.randint(1, 40)
        values, box = np.arange(np.prod(shape)).reshape(shape), random_box(generator, shape)
        runs = [band.of(values).ravel() for band in bands(box, most)]
        assert max(map(len, runs)) <= most
        np.testing.assert_array_equal(np.concatenate(runs), box.of(values).ravel())


def test_tiling_agrees_with_counting():
    generator, seen = random.Random(1), set()
    for _ in range(500):
        shape = random_shape(generator)
        boxes = list(bands(Box.whole(shape), generator.randint(1, 30)))
        for _ in range(generator.randint(0, 2)):
            boxes[generator.randrange(len(boxes))] = generator.choice([random_box(generator, shape), boxes[0]])
        counts = np.zeros(shape, int)
        for box in boxes:
            box.of(counts)[...] += 1
        exact = tile_exactly(shape, *(np.array(corners, int).reshape(len(boxes), -1) for corners in zip(*boxes)))
        assert exact == (counts == 1).all()
        seen.add(exact)
    assert seen == {True, False}


def test_any_box_is_read_and_checked(tmp_path, monkeypatch):
    generator = random.Random(2)
    monkeypatch.setattr(tensor_file, "BLOCK_BYTES", 16)
    monkeypatch.setattr(tensor_file, "_RUN_BYTES", 64)
    for trial in range(150):
        monkeypatch.setattr(tensor_file, "_GAP_BYTES", generator.choice([0, 8, 64, 1 << 15]))
        shape, path = random_shape(generator), tmp_path / str(trial)
        values, box = np.arange(np.prod(shape), dtype=np.int32).reshape(shape), random_box(generator, shape)
        write_file(path, [Outgoing("x", "int32", shape, [values].copy)], {}, checksums=True)
        file, out = TensorFile(path), np.empty(box.shape, generator.choice([np.int32, np.float64]))
        file.verify("x", box)
        file.read("x", box, out)
        np.testing.assert_array_equal(out, box.of(values))
        flip(path, file.tensors["x"].offset + 4 * int(generator.choice(out.ravel())))
        with pytest.raises(hp.CheckpointError, match="checksum"):
            file.verify("x", box)


def large_job(ranks, layers):
    """Four stages, each of two replicas of a grid of tensor parallel 4 by the remaining ranks."""
    shapes, rows = [[8192, 8192], [28672, 8192], [8192]], ranks // 32
    tables = []
    for stage in range(4):
        keys = itertools.product(range(stage * layers, (stage + 1) * layers), range(3))
        tensors = {f"model/{layer}.{cut}": ["float32", cut] for layer, cut in keys}
        tables.append(
            {"tensors": tensors, "shapes": shapes, "buffers": [], "aliases": {}, "groups": [], "optimizer": {}}
        )
    reports = []
    for stage, _, row, column in itertools.product(range(4), range(2), range(rows), range(4)):
        boxes = [[[row * s[0] // rows, column * 2048], [(row + 1) * s[0] // rows, (column + 1) * 2048]] for s in shapes]
        reports.append((stage, [*boxes[:2], [boxes[2][0][:1], boxes[2][1][:1]]]))
    return tables, reports


def planning_steps(ranks, layers):
    job, steps = large_job(ranks, layers), itertools.count()

    def count(frame, event, argument):
        next(steps)
        return count

    sys.settrace(count)
    try:
        plan = SavePlan(*job)
    finally:
        sys.settrace(None)
    assert max(len(json.dumps(duties)) for duties in plan.write_items) < 200
    return next(steps)


def test_planning_grows_with_ranks_plus_tensors():
    small = planning_steps(1024, 10)
    assert planning_steps(16384, 10) < 17 * small
    assert planning_steps(1024, 100) - small < 1.1 * (planning_steps(32, 100) - planning_steps(32, 10))


@pytest.mark.parametrize("is_enabled", [True, False])
def test_planning_sets_off_no_collections_and_leaves_the_collector_as_it_was(is_enabled):
    job, phases = large_job(1024, 10), []
    gc.collect()
    gc.callbacks.append(lambda phase, _: phases.append(phase))
    try:
        gc.enable() if is_enabled else gc.disable()
        SavePlan(*job)
        assert phases.count("start") <= 1  # as it is switched on again
        with pytest.raises(ValueError, match="gaps or overlap"):
            SavePlan(job[0], job[1][:3])
        assert gc.isenabled() == is_enabled
    finally:
        gc.callbacks.pop()
        gc.enable()


@pytest.mark.ranks(4)
def test_reports_climb_a_deep_tree(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hyper_parallel.core.objects._FAN_IN", 1)
        hp.save_checkpoint(tmp_path, build("grid", 1))
        hp.load_checkpoint(tmp_path, model := build("rows", 2))
    assert_holds(model, 1)
