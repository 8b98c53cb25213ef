"""A simulated accelerator for torch, on which our device code runs unchanged. docs/simulator.md is its manual.

    native/              the device itself: memory, streams and kernels, which write a journal
    device.py            starts it in this process, as torch.npu or as torch.cuda
    process_group.py     its NCCL or HCCL
    kernels.py           how an op becomes one kernel; the *_kernels.py files hold them
    timeline.py          reads the journal: counts, peak memory, races and modelled time
    autoload.py          the device for a whole command: `python -m tests.simulator COMMAND`

Importing this package loads neither torch nor the device.
"""

from tests.simulator.session import finish, measure, report, settings, start
from tests.simulator.timeline import Report

__all__ = ["Report", "finish", "measure", "report", "settings", "start"]
