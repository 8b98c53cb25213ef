"""Join the ranks' traces into one file that Perfetto opens.

  HYPER_PARALLEL_TRACE=traces hyper-parallel train demo --nproc 2
  hyper-parallel trace traces

The trace shows each rank's gathers, reductions, messages and waits.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from hyper_parallel.cli import refuse_extra
from hyper_parallel.errors import UsageError
from hyper_parallel.transport.trace import join_traces
from hyper_parallel.transport.wire import name_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="the one that HYPER_PARALLEL_TRACE named")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: trace.json in the folder")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    refuse_extra(extra, "trace")
    output = args.output or args.folder / "trace.json"
    if output.is_dir():
        raise UsageError(f"{output} is a folder. Give --output a file's name.")
    try:
        missing = join_traces(args.folder, output)
    except OSError as error:
        raise UsageError(f"Cannot join {args.folder} into {output}: {error.strerror}.") from None
    if missing:
        print(f"No trace of {name_ranks(missing)}. Copy the other hosts' files into {args.folder}.", file=sys.stderr)
    print(f"Wrote {output}. Open it at https://ui.perfetto.dev.")
    return 0
