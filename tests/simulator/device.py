"""Loads the native device into torch, and gives it the Python side that torch.cuda or torch_npu's torch.npu has."""

import ctypes
import sys
import types

import torch

from tests.simulator import (
    attention_kernels,
    basic_kernels,
    build,
    expert_kernels,
    journal,
    optimizer_kernels,
    process_group,
)
from tests.simulator.session import settings


def install(devices):
    as_cuda = settings.flavour == "cuda"
    if as_cuda and torch.backends.cuda.is_built():
        raise RuntimeError("The flavour 'cuda' takes CUDA's place, so it needs a CPU build of torch.")
    if not as_cuda:
        torch.utils.rename_privateuse1_backend("npu")
    ctypes.CDLL(str(build.library())).start(as_cuda, devices, settings.hollow, _on_sync)
    if as_cuda:
        vars(torch.cuda).update(_module_members(devices))
        _bypass_cuda_bindings()
    else:
        npu = types.ModuleType("torch.npu")
        vars(npu).update(_module_members(devices))
        torch._register_device_module("npu", npu)
        torch.utils.generate_methods_for_privateuse1_backend()
    for kernels in (basic_kernels, attention_kernels, expert_kernels, optimizer_kernels):
        kernels.register(settings.flavour)
    process_group.register()


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _on_sync(what):
    """Blames the innermost frame outside torch and this package."""
    frame = sys._getframe().f_back
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", "tests.simulator.", "contextlib")):
        frame = frame.f_back
    place = f"{frame.f_code.co_filename.rpartition('hyper_parallel/')[2]}:{frame.f_lineno}" if frame else "backward"
    journal.note(f"sync {what.decode()} {place}")


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device(settings.device_type, _index(device)))


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, settings.device_type)


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def _module_members(devices):
    accelerator, generator = torch.accelerator, torch.Generator()
    journal.native.use_generator(generator)
    return {
        "generator": generator,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_is_in_bad_fork": lambda: False,
        "device_count": lambda: devices,
        "get_device_name": lambda device=None: f"simulated {settings.device_type}",
        "get_device_properties": lambda device=None: types.SimpleNamespace(total_memory=80 * 2**30),
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
        "current_device": accelerator.current_device_index,
        "set_device": lambda device: accelerator.set_device_index(_index(device)),
        "device": lambda device: accelerator.device_index(_index(device)),
        "Stream": Stream,
        "Event": Event,
        "current_stream": lambda device=None: accelerator.current_stream(),
        "set_stream": accelerator.set_stream,
        "stream": _StreamContext,
        "synchronize": lambda device=None: accelerator.synchronize(),
        "max_memory_allocated": lambda device=None: journal.native.peak_memory(False),
        "reset_peak_memory_stats": lambda device=None: journal.native.peak_memory(True),
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda new_state, device=None: generator.set_state(new_state),
    }


class _StreamContext:
    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        self._before = torch.accelerator.current_stream()
        torch.accelerator.set_stream(self._before if self._stream is None else self._stream)

    def __exit__(self, *_):
        torch.accelerator.set_stream(self._before)


def _bypass_cuda_bindings():
    """What a CPU build of torch has compiled out. The answers are an H100's."""
    properties = types.SimpleNamespace(name="simulated cuda", major=9, minor=0, total_memory=80 * 2**30)
    vars(properties).update(memory_clock_rate=2_619_000, memory_bus_width=5120)
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        empty_cache=lambda: None,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda including_emulation=True: True,
        get_device_properties=lambda device=None: properties,
    )
    resize = torch.UntypedStorage.resize_

    def resize_storage(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        with journal.unseen():
            journal.native.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
        return storage

    torch.UntypedStorage.resize_ = resize_storage
