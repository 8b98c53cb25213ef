"""Check a pipeline schedule and draw its timeline.

  hyper-parallel schedule zero_bubble --ranks 4 --microbatches 8 --svg zero_bubble.svg
  hyper-parallel schedule my_schedule.txt

A file has one line of actions for each rank, such as "0F0 0F1 0B0 0B1".
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from hyper_parallel.cli import refuse_extra
from hyper_parallel.errors import UsageError

_MOST_BYTES = 64 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "schedule",
        help="gpipe, 1f1b, zero_bubble; interleaved, looped_bfs, interleaved_zero_bubble, zbv_zero_bubble; or a file",
    )
    parser.add_argument("--ranks", type=int, default=4, metavar="N", help="default: 4")
    parser.add_argument("--microbatches", type=int, default=8, metavar="N", help="default: 8")
    parser.add_argument("--stages-per-rank", type=int, metavar="N", help="default: 1 for the first three, else 2")
    parser.add_argument(
        "--costs",
        type=float,
        nargs=3,
        default=(1, 1, 1),
        metavar=("F", "I", "W"),
        help="of the forward, input-gradient and weight-gradient passes; default: 1 1 1",
    )
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also write the timeline there")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    from hyper_parallel.pipeline.generators import GENERATORS, usual_stages_per_rank
    from hyper_parallel.pipeline.plan import PipelinePlan

    refuse_extra(extra, "schedule")
    try:
        if args.schedule in GENERATORS:
            default = usual_stages_per_rank(args.schedule)
            chunks = default if args.stages_per_rank is None else args.stages_per_rank
            plan = PipelinePlan.named(args.schedule, args.ranks, args.microbatches, chunks)
        elif not os.path.isfile(args.schedule):
            raise ValueError(f"{args.schedule!r} is neither a file nor one of {', '.join(GENERATORS)}.")
        elif os.path.getsize(args.schedule) > _MOST_BYTES:
            raise ValueError(f"{args.schedule!r} is over {_MOST_BYTES >> 20} MiB, too large for a schedule.")
        else:
            plan = PipelinePlan(Path(args.schedule).read_text(encoding="utf-8-sig", errors="replace"))
        timeline = plan.simulate(*args.costs)
        if args.svg:
            args.svg.write_text(timeline.svg())
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from None
    print(timeline.text(colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))
    print(f"time {timeline.makespan:g}, idle / busy {timeline.bubble:.3f}, most in flight {plan.peak_in_flight}")
    return 0
