"""Run a Python script on several ranks of this host.

  hyper-parallel run --nproc 2 train.py --lr 0.1

Everything after the script goes to the script. When one rank fails, all stop and its traceback is shown.
Where srun, mpirun or Kubeflow starts this command several times, the ranks of all form one job.
"""

from __future__ import annotations

import argparse
import os
import sys

from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.runtime.environment import read_nodes
from hyper_parallel.runtime.launcher import STANDALONE, announce_bare_job, drop_stray_variables, launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n", "--nproc", "--nproc-per-node", "--nproc_per_node", type=int, default=1, metavar="N", help="default: 1"
    )
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module, as with `python -m`")
    parser.add_argument("--standalone", action="store_true", help="a job of its own, whatever has started this command")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script, then its arguments")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    if extra:
        raise UsageError(f"Unknown option {extra[0]}. The script's own options go after its name.")
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise UsageError("Name the script to run, as in `hyper-parallel run --nproc 2 train.py`.")
    if not args.module and not os.path.exists(words[0]):
        raise UsageError(f"The script {words[0]!r} does not exist. Check the path, or use -m for a module.")
    with as_usage_error("This command was started as part of a job (--standalone ignores that). "):
        node = None if args.standalone else read_nodes(os.environ)
        if node and node.size == 1:
            drop_stray_variables()
        elif node:
            announce_bare_job(node, "node", STANDALONE)
    return launch([sys.executable, *(["-m"] if args.module else []), *words], args.nproc, node=node)
