"""Writing to the device's journal from Python, unseen by the modes and subclasses of the code under test."""

import contextlib

import torch

native = torch.ops.simulator


@contextlib.contextmanager
def unseen():
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def note(entry):
    with unseen():
        native.note(entry)


def warn(text):
    """For what works here, but is slow or missing on hardware. It shows in `Report.warnings`."""
    note(f"warning {text}")


def accesses(reads, writes):
    with unseen():
        return "".join(native.access(mode, t) for mode, tensors in (("r", reads), ("w", writes)) for t in tensors)


def host_alias(tensor):
    with unseen():
        return native.host_alias(tensor)


def sync(why):
    """For a kernel in which the host waits for the current stream."""
    note(f"sync stream {torch.accelerator.current_stream().stream_id} {why} kernel")
