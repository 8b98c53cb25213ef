"""The device of this process: how it was started, and what it has done since."""

import importlib
from dataclasses import dataclass

from tests.simulator.timeline import LINK, Timeline

DEVICE_TYPES = {"ascend": "npu", "cuda": "cuda"}


@dataclass
class Settings:
    flavour: str | None = None  # until `start`
    hollow: bool = False
    coalescing: bool = True  # the only one that may change later

    @property
    def device_type(self):
        return DEVICE_TYPES[self.flavour]


settings, _timeline = Settings(), Timeline()


def start(flavour="ascend", *, hollow=False, devices=8, coalescing=True):
    """Give this process the device, for good. Call it before any backward.

    Args:
        flavour: "ascend" is the device "npu" with torch_npu's ops and "hccl". "cuda" is "cuda" with "nccl".
        hollow: Keep shapes only, so that models of real size run. Every value read is 0, or 1 by `item`.
        devices: How many the host shows.
        coalescing: Whether the process group has the coalesced collectives.
    """
    if flavour not in DEVICE_TYPES:
        raise ValueError(f"Unknown flavour {flavour!r}. Use one of {', '.join(DEVICE_TYPES)}.")
    if settings.flavour:
        raise RuntimeError(f"This process already has a simulated device, '{settings.device_type}'.")
    settings.flavour, settings.hollow, settings.coalescing = flavour, hollow, coalescing
    importlib.import_module("tests.simulator.device").install(devices)


def report(link=LINK):
    """What the device has done since the last report. `link` is its bytes a second to other ranks."""
    import torch

    if not settings.flavour:
        raise RuntimeError("This process has no simulated device. Use a simulated link, or call start().")
    return _timeline.read(torch.ops.simulator.take_journal(), link)


def measure(step, *, warm_ups=1, link=LINK):
    """The report of one call of `step`, after others. Its faults include theirs and any earlier ones."""
    for _ in range(warm_ups):
        step()
    faults = report(link).faults
    step()
    measured = report(link)
    measured.faults += faults
    return measured


def finish():
    """Fail if there has been a fault that no report has shown. The harness calls this after each test."""
    if settings.flavour and (faults := report().faults):
        raise AssertionError(f"The simulated device found faults: {dict(faults)}")
