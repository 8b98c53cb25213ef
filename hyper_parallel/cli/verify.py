"""Check that a config's layout trains as one process does.

  hyper-parallel verify demo --nproc 2
  hyper-parallel verify run.yaml --across-backends --json
  hyper-parallel verify ./my-transformers-model

It trains a few steps both ways, shrinking what is large, and names the first module that departs. It runs on
train.device, or on the CPU if this host has none; ranks share the devices if there are too few. Any key of the config
can be overridden as --dotted.key=value. The exit status is 0 if the runs agree, 1 if they differ, 2 for bad input,
and 3 if one of them fails.

Given the folder of a transformers model, it tries each axis in turn, and says which agree and why any is refused.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from hyper_parallel.errors import as_usage_error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, `demo`, or a model's folder")
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks to start (default: enough for each axis)")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--tolerance", type=float, metavar="X", help="relative (default: 1e-3, or 2e-2 in 16 bits)")
    parser.add_argument("--across-backends", action="store_true", help="run the one process on the other framework")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    from hyper_parallel.trainer import load_config
    from hyper_parallel.trainer.certificate import certify
    from hyper_parallel.trainer.config_file import with_overrides
    from hyper_parallel.trainer.verify import RunFailedError, Verification
    from hyper_parallel.verification.api import check_settings

    with as_usage_error("--"):
        check_settings(args.steps, args.tolerance)
    verify: Callable[[float | None], Any]
    if os.path.isfile(os.path.join(args.config, "config.json")):
        config = with_overrides({}, ["--model.name=hf", f"--model.weights_path={os.path.abspath(args.config)}", *extra])
        verify = partial(certify, config, args.nproc or 2, args.steps)
    else:
        verify = Verification(load_config(args.config, extra), args.nproc, args.steps, args.across_backends).run
    os.environ.setdefault("GLOG_v", "3")  # MindSpore's errors only
    try:
        report = verify(args.tolerance)
    except RunFailedError as error:
        print(f"hyper-parallel: error: {error}", file=sys.stderr)
        return 3
    print(report.to_json() if args.json else report)
    return 0 if report.passed else 1
