"""Train a language model from a YAML config.

  hyper-parallel train demo --nproc 2
  hyper-parallel train run.yaml --nproc 4 --train.backend=mindspore --train.optimizer.lr=3e-4

Any key of the config can be overridden as --dotted.key=value. Under torchrun, msrun or srun, leave out --nproc.
A run resumes from the newest whole checkpoint in its output_dir. SIGTERM, SIGUSR1 and SIGHUP save one, and then exit
with 128 plus the signal's number.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile

from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.runtime.environment import read_launch
from hyper_parallel.runtime.launcher import MOST_RANKS, announce_bare_job, drop_stray_variables, launch
from hyper_parallel.runtime.output import fill_closed_descriptors, lossy_output
from hyper_parallel.runtime.restarts import with_restarts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or `demo`")
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks to start on this host (default: 1)")
    parser.add_argument(
        "--stop-after", type=int, metavar="STEP", help="save and stop early, with the schedule unchanged"
    )
    parser.add_argument(
        "--max-restarts", type=int, default=0, metavar="N", help="go on from the last checkpoint after so many crashes"
    )


def run(args: argparse.Namespace, extra: list[str]) -> int:
    from hyper_parallel.checkpoint import CheckpointError
    from hyper_parallel.verification import AuditError

    if args.stop_after is not None and args.stop_after < 1:
        raise UsageError(f"--stop-after must be 1 or more, not {args.stop_after}.")
    if args.nproc is not None and not 1 <= args.nproc <= MOST_RANKS:
        raise UsageError(f"--nproc must be from 1 to {MOST_RANKS}, not {args.nproc}.")
    if args.max_restarts < 0:
        raise UsageError(f"--max-restarts must be 0 or more, not {args.max_restarts}.")
    fill_closed_descriptors()
    with as_usage_error(""):
        if args.nproc:
            drop_stray_variables()
        started = (place := read_launch(os.environ)).size
    announce_bare_job(place, "rank", "To start ranks here with --nproc, or to train alone, unset them.")
    if started > 1 and args.nproc not in (None, started):
        raise UsageError(f"A launcher has already started {started} ranks. Leave out --nproc {args.nproc}.")
    if started > 1 and args.max_restarts:
        raise UsageError(
            f"Only the launcher that has started these {started} ranks can start them again. Leave out --max-restarts "
            "here, and use torchrun's own --max-restarts or Slurm's requeue."
        )
    try:
        with lossy_output():
            return _train(args, extra, started)
    except (AuditError, CheckpointError) as error:
        raise UsageError(str(error)) from None


def _train(args: argparse.Namespace, overrides: list[str], started: int) -> int:
    from hyper_parallel.trainer import Trainer, load_config
    from hyper_parallel.trainer.capacity import check_fits_here, check_mesh_fits_here
    from hyper_parallel.trainer.checkpointer import newest_progress
    from hyper_parallel.trainer.checks import checked, fetch_inputs

    size = args.nproc or started
    config = load_config(args.config, overrides)
    if started == 1:
        check_mesh_fits_here(config, size)
    config = checked(config, size)
    if started == 1:  # another launcher's ranks must meet first, or a slow host would miss the others
        check_fits_here(config, size)
        fetch_inputs(config, newest_progress(config))
    if size == started and not args.max_restarts:
        os.environ.setdefault("GLOG_v", "3")  # MindSpore's errors only
        trainer = Trainer(config)
        trainer.run(args.stop_after, return_rows=False)
        return 128 + trainer.stopped_by if trainer.stopped_by else 0  # to a scheduler, 0 would mean that it is finished
    # The ranks get what was checked, even if the file was a pipe or changes meanwhile.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
        file.write(config.model_dump_json(exclude_unset=True))
        file.flush()
        stop = [f"--stop-after={args.stop_after}"] if args.stop_after else []
        command = [sys.executable, "-m", "hyper_parallel", "train", file.name, *stop]
        return with_restarts(lambda: launch(command, size), args.max_restarts)
