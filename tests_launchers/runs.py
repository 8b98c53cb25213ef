"""A training run that can be disturbed, and the curve that it should have."""

import json

from tests.harness.pool import ROOT, Pool
from tests.trainer.runs import assert_same_curves, small_config, train_plainly

# The run holds still after the last step allowed, until SIGTERM, so that a test can disturb it at a known one.
SCRIPT = """
import os, pathlib, runpy, signal, sys, time
from hyper_parallel.trainer import Trainer
from hyper_parallel import get_rank, get_world_size
step = Trainer.step
def held_step(trainer):
    row = step(trainer)
    if get_rank() == 0:
        with open("steps", "a") as file:
            print(row["step"], get_world_size(), file=file)
    ending, handler = [], signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *arguments: ending.append(handler(*arguments)))
    while not ending and row["step"] >= int(pathlib.Path("allowed").read_text() or 0):
        time.sleep(0.05)
    signal.signal(signal.SIGTERM, handler)
    return row
Trainer.step = held_step
sys.argv = [{train!r}, "run.yaml"]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
STEPS = 12


class Run:
    def __init__(self, folder):
        self._folder = folder
        self._config = small_config(
            folder, {"train.backend": "torch", "train.max_steps": STEPS, "train.checkpoint.save_steps": 2}
        )
        (folder / "run.yaml").write_text(self._config.model_dump_json())
        (folder / "train.py").write_text(SCRIPT.format(train=str(ROOT / "scripts" / "train_lm.py")))
        (folder / "steps").touch()

    def allow(self, step):
        (self._folder / "allowed").write_text(str(step))

    def steps(self):
        """Those taken so far, each with the size of the job that took it."""
        return [tuple(map(int, line.split())) for line in (self._folder / "steps").read_text().splitlines()]

    def assert_unbroken(self):
        rows = list(map(json.loads, (self._folder / "run" / "metrics.jsonl").read_text().splitlines()))
        assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
        pool = Pool()
        try:
            assert_same_curves(rows, pool.shared("torch", 1).run(train_plainly, self._config)[0])
        finally:
            pool.close()
