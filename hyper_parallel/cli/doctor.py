"""Show what works on this host, and how to mend what does not.

It tries each installed framework on two CPU ranks, over each transport, and looks for known bad set-ups. The exit
status is 1 if it finds a problem, and 0 if at most warnings.
"""

from __future__ import annotations

import argparse
import json

from hyper_parallel.cli import refuse_extra
from hyper_parallel.platform import NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=NAMES, help="look at only this framework")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    from hyper_parallel.cli._checkup import check_up

    refuse_extra(extra, "doctor")
    findings = []
    for finding in check_up([args.backend] if args.backend else NAMES):
        findings.append(finding)
        if not args.json:
            print(f"{finding.status:8} {finding.subject:22} {finding.detail}", flush=True)
            if finding.fix:
                print(f"{'':31} Fix: {finding.fix}")
    problems = sum(finding.status == "problem" for finding in findings)
    if args.json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return 1 if problems else 0
