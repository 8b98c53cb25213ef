"""Gives the device to every process of a command, as installing torch_npu does: by an entry point that torch loads."""

import json
import os
from pathlib import Path

from tests.simulator import build, session

VARIABLE = "SIMULATED_DEVICE"


def environment(**options):
    """The variables under which `import torch` calls `start(**options)`."""
    folder = build.cache() / "autoload"
    package = folder / "simulated_device-0.dist-info"
    if not (package / "entry_points.txt").exists():
        package.mkdir(parents=True, exist_ok=True)
        (package / "METADATA").write_text("Name: simulated-device\nVersion: 0\n")
        (package / "entry_points.txt").write_text(f"[torch.backends]\nsimulated_device = {__name__}:load\n")
    paths = [str(Path(__file__).parents[2]), str(folder)]
    return {VARIABLE: json.dumps(options), "PYTHONPATH": os.pathsep.join(paths)}


def inherited():
    """Those variables, if this process runs under them."""
    return environment(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else {}


def load():
    session.start(**json.loads(os.environ[VARIABLE]))
