"""The `hyper-parallel` command.

Each module here is a command. The first line of its docstring is its help, `add_arguments(parser)` declares its
options, and `run(args, extra)` gets them with the arguments left over. It imports what is heavy inside `run`.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import pkgutil
import select
import signal
import sys
import warnings
from collections.abc import Sequence

from hyper_parallel.errors import UsageError
from hyper_parallel.runtime.reports import report_failure


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(argv)
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()  # at exit, a failure could not be caught
    except BrokenPipeError:
        if not _has_lost_its_reader():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for what is still buffered
        return 128 + signal.SIGPIPE


def _has_lost_its_reader() -> bool:
    """Whether standard output is the broken pipe, as after `| head`. Any other is a fault to report."""
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _run(argv: Sequence[str] | None) -> int:
    args, extra = _parser().parse_known_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a path's or a sample's characters
    warnings.formatwarning = lambda message, *_, **__: f"hyper-parallel: warning: {message}\n"
    try:
        return int(args.run_command(args, extra))
    except UsageError as error:
        line = f"hyper-parallel: error: {error}\n"
        if not report_failure(error, line, status=2):
            sys.stderr.write(line)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hyper-parallel", description="Train models across many devices on PyTorch and MindSpore alike."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for _, name, _ in pkgutil.iter_modules(__path__):
        if name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{name}")
        text = (module.__doc__ or name).strip()
        command = commands.add_parser(
            name.replace("_", "-"),
            help=text.splitlines()[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    return parser


def refuse_extra(extra: Sequence[str], command: str) -> None:
    if extra:
        raise UsageError(f"Unknown argument {extra[0]}. See `hyper-parallel {command} --help`.")
