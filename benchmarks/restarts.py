"""Kills random ranks of the demo at random moments, and compares the run with an unbroken one. Linux only.

python -m benchmarks.restarts [--kills 100] [--write]
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.__main__ import write_section
from benchmarks.harness import Table, verdict
from hyper_parallel.checkpoint import Checkpoint, list_checkpoints
from hyper_parallel.trainer.run_files import TIMINGS, read_metrics
from tests.harness.pool import clean_environment

SAVE_STEPS = 4  # so often that many kills fall into a save
WHILE_STARTING = 0.1  # the share of the kills that come before a restart's first step


@dataclass
class Outcome:
    victims: list[int] = field(default_factory=list)
    recoveries: list[float] = field(default_factory=list)  # seconds from a kill to the end of the next step
    steps: int = 0


def train_command(folder, ranks, *more):
    """The run is longer than any number of kills needs."""
    settings = "max_steps=100000", "optimizer.lr_warmup_ratio=0.0001", f"checkpoint.save_steps={SAVE_STEPS}"
    words = [f"--train.{each}" for each in (*settings, "device=cpu", f"checkpoint.output_dir={folder}")]
    return [sys.executable, "-m", "hyper_parallel", "train", "demo", f"--nproc={ranks}", *words, *more]


def pid_of(launcher, rank):
    """Among the launcher's own children, once it has started."""
    while launcher.poll() is None:
        for child in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split():
            with contextlib.suppress(OSError):
                if f"RANK={rank}".encode() in Path(f"/proc/{child}/environ").read_bytes().split(b"\0"):
                    return int(child)
        time.sleep(0.01)
    raise RuntimeError("The launcher has ended.")


def read_until(job, start):
    said = []
    for line in job.stdout:
        if line.startswith(start):
            return
        said.append(line)
    raise RuntimeError(f"The run ended with status {job.wait()}:\n{''.join(said[-30:])}")


def run_with_kills(folder, kills, ranks, seed, *more):
    """Each rank is the victim equally often. After the last kill, SIGTERM ends the run."""
    draw, outcome, startup = random.Random(seed), Outcome(), None
    outcome.victims = draw.sample([kill % ranks for kill in range(kills)], kills)
    command = train_command(folder, ranks, f"--max-restarts={kills}", *more)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=clean_environment(), text=True, **pipes) as job:
        try:
            killed_at = None
            for victim in [*outcome.victims, None]:
                began = time.monotonic()
                if startup and victim is not None and draw.random() < WHILE_STARTING:
                    time.sleep(draw.uniform(0, startup))
                else:
                    read_until(job, "step ")
                    startup = time.monotonic() - began
                    outcome.recoveries += [time.monotonic() - killed_at] if killed_at else []
                    for _ in range(draw.randrange(3 * SAVE_STEPS)):
                        read_until(job, "step ")
                    began = time.monotonic()
                    read_until(job, "step ")
                    time.sleep(draw.uniform(0, time.monotonic() - began))  # anywhere within a step
                if victim is not None:
                    os.kill(pid_of(job, victim), signal.SIGKILL)
                    killed_at = time.monotonic()
                    read_until(job, "hyper-parallel: restart ")
        finally:
            job.terminate()
        said = job.stdout.read()
    if job.returncode != 128 + signal.SIGTERM or "Stopped by SIGTERM" not in said:
        raise RuntimeError(f"The run ended with status {job.returncode}:\n{said}")
    outcome.steps = json.loads((folder / "run.json").read_text())["steps"]
    return outcome


def differences(folder, unbroken):
    """The steps whose rows differ in any bit or are not there once, the samples lost, and the weights that differ."""
    ours, theirs = ([{**row, **dict.fromkeys(TIMINGS)} for row in read_metrics(each)] for each in (folder, unbroken))
    last, expected = (Checkpoint(list_checkpoints(each, "step-*")[-1]) for each in (folder, unbroken))
    return (
        sum(a != b for a, b in zip(ours, theirs)) + abs(len(ours) - len(theirs)),
        expected.extra["samples"] - last.extra["samples"],
        sum(not np.array_equal(last.tensor(name), expected.tensor(name)) for name in expected.shapes),
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.restarts", description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", action="store_true", help="put the table into docs/performance.md")
    args = parser.parse_args()
    if args.kills < 1:
        parser.error("--kills must be 1 or more")
    with tempfile.TemporaryDirectory() as name:
        folder, unbroken, backend = Path(name, "killed"), Path(name, "unbroken"), f"--train.backend={args.backend}"
        outcome = run_with_kills(folder, args.kills, args.nproc, args.seed, backend)
        command = train_command(unbroken, args.nproc, backend, f"--stop-after={outcome.steps}")
        subprocess.run(command, env=clean_environment(), stdout=subprocess.DEVNULL, check=True)
        found, lost = differences(folder, unbroken), json.loads((folder / "run.json").read_text())["lost"]
    rows = [
        ["Kills", args.kills],
        ["Of rank 0", outcome.victims.count(0)],
        ["While the ranks were starting", args.kills - len(outcome.recoveries)],
        ["Steps", outcome.steps],
        *zip(("Steps whose metrics differ in any bit", "Samples lost", "Weights that differ in any bit"), found),
        ["Training again, median, s", statistics.median(outcome.recoveries)],
        ["Training again, slowest, s", verdict(max(outcome.recoveries), at_most=10)],
        ["Lost, by the run's own report", f"{lost['steps']} steps and {lost['seconds']:.0f} s"],
    ]
    caption = (
        f"The demo on {args.nproc} ranks of {args.backend} under `--max-restarts`, saving every {SAVE_STEPS} steps, "
        "against an unbroken run. Each kill is a SIGKILL. A time runs from a kill to the end of the next step."
    )
    print(text := Table("Killed ranks", ["", ""], rows, caption).markdown())
    if args.write:
        write_section("restarts", text)
    return int(any(found))


if __name__ == "__main__":
    sys.exit(main())
