"""Runs a command with the simulated device in each of its processes."""

import argparse
import os

from tests.simulator import autoload
from tests.simulator.session import DEVICE_TYPES

parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
parser.add_argument("--flavour", choices=DEVICE_TYPES, default="ascend")
parser.add_argument("--devices", type=int, default=8, help="how many the host shows")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = vars(parser.parse_args())
if not (command := options.pop("command")):
    parser.error("name a command to run")
os.execvpe(command[0], command, {**os.environ, **autoload.environment(**options)})
