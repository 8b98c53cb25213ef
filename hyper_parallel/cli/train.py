"""Train a language model from a YAML config.

  hyper-parallel train demo --nproc 2
  hyper-parallel train run.yaml --nproc 4 --train.backend=mindspore --train.optimizer.lr=3e-4

Any key of the config can be overridden as --dotted.key=value. Under torchrun, msrun or srun, leave out --nproc.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile

from hyper_parallel.errors import UsageError
from hyper_parallel.runtime.environment import read_launch
from hyper_parallel.runtime.launcher import MOST_RANKS, launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or `demo`")
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks to start on this host (default: 1)")
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="stop early, with the schedule unchanged")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    from hyper_parallel.trainer import Trainer, load_config
    from hyper_parallel.trainer.corpus import load_samples
    from hyper_parallel.trainer.preflight import check_runnable, fit_to_ranks

    if args.stop_after is not None and args.stop_after < 1:
        raise UsageError(f"--stop-after must be 1 or more, not {args.stop_after}.")
    if args.nproc is not None and not 1 <= args.nproc <= MOST_RANKS:
        raise UsageError(f"--nproc must be from 1 to {MOST_RANKS}, not {args.nproc}.")
    try:
        started = read_launch(os.environ).size
    except ValueError as error:
        raise UsageError(str(error)) from None
    if started > 1 and args.nproc not in (None, started):
        raise UsageError(f"A launcher has already started {started} ranks. Leave out --nproc {args.nproc}.")
    config, size = load_config(args.config, extra), args.nproc or started
    fit_to_ranks(config, size)
    if size == started:
        os.environ.setdefault("GLOG_v", "3")  # MindSpore's errors only
        Trainer(config).run(args.stop_after)
        return 0
    check_runnable(config)
    load_samples(config)
    # The ranks get what was checked, even if the file was a pipe or changes meanwhile.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as checked:
        checked.write(config.model_dump_json(exclude_unset=True))
        checked.flush()
        stop = [f"--stop-after={args.stop_after}"] if args.stop_after else []
        return launch([sys.executable, "-m", "hyper_parallel", "train", checked.name, *stop], size)
