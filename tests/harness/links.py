"""The links that put a test's ranks on a simulated device. Each gives the options of `simulator.start`."""

import functools
import importlib.util
import shutil
from pathlib import Path

from tests.simulator.session import DEVICE_TYPES

SIMULATED = {
    "simulated": {"flavour": "ascend"},
    "simulated-cuda": {"flavour": "cuda"},
    "hollow": {"flavour": "ascend", "hollow": True},
    "hollow-cuda": {"flavour": "cuda", "hollow": True},
}


def device_of(link, otherwise):
    return DEVICE_TYPES[SIMULATED[link]["flavour"]] if link in SIMULATED else otherwise


def exists(link, backend):
    """MindSpore has its stand-in device under "simulated". CUDA can be simulated only where torch has none."""
    if link not in SIMULATED:
        return link != "gloo" or has_torch()
    if backend == "mindspore":
        return link == "simulated"
    return has_torch() and has_compiler() and (device_of(link, None) != "cuda" or _torch_lacks_cuda())


@functools.cache
def has_compiler():
    return shutil.which("g++") is not None


@functools.cache
def has_torch():
    return importlib.util.find_spec("torch") is not None


@functools.cache
def _torch_lacks_cuda():
    return not any(Path(importlib.util.find_spec("torch").origin).parent.glob("lib/libtorch_cuda*"))
