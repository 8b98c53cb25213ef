"""Check that a config's layout trains as one process does.

  hyper-parallel verify demo --nproc 2
  hyper-parallel verify run.yaml --across-backends --json

It trains a few steps both ways, shrinking what is large, and names the first module that departs. It runs on
train.device, or on the CPU if this host has none; ranks share the devices if there are too few. Any key of the config
can be overridden as --dotted.key=value. The exit status is 0 if the runs agree, 1 if they differ, 2 for bad input,
and 3 if one of them fails.
"""

from __future__ import annotations

import argparse
import os
import sys

from hyper_parallel.errors import as_usage_error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or `demo`")
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks to start (default: enough for each axis)")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--tolerance", type=float, metavar="X", help="relative (default: 1e-3, or 2e-2 in 16 bits)")
    parser.add_argument("--across-backends", action="store_true", help="run the one process on the other framework")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    from hyper_parallel.trainer import load_config
    from hyper_parallel.trainer.verify import RunFailedError, Verification
    from hyper_parallel.verification.api import check_settings

    with as_usage_error("--"):
        check_settings(args.steps, args.tolerance)
    verification = Verification(load_config(args.config, extra), args.nproc, args.steps, args.across_backends)
    os.environ.setdefault("GLOG_v", "3")  # MindSpore's errors only
    try:
        report = verification.run(args.tolerance)
    except RunFailedError as error:
        print(f"hyper-parallel: error: {error}", file=sys.stderr)
        return 3
    print(report.to_json() if args.json else report)
    return 0 if report.passed else 1
