"""Devices on torch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
_NEEDS = {"cuda": "a CUDA build of torch and a GPU", "npu": "the `npu` extra, Ascend's CANN and an NPU"}


class TorchDevice:
    def available(self) -> list[str]:
        found = [kind for kind in _VISIBLE if hasattr(torch, kind) and getattr(torch, kind).is_available()]
        return [*found, "cpu"]

    def select(self, device_type: str, local_rank: int) -> None:
        if device_type == "cpu":
            return
        if device_type == "npu" and not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu"):
            importlib.import_module("torch_npu")  # torch does so itself unless TORCH_DEVICE_BACKEND_AUTOLOAD=0
        if device_type not in self.available():
            needs = f": that needs {_NEEDS[device_type]}" if device_type in _NEEDS else ""
            raise RuntimeError(f"torch finds no '{device_type}' device here{needs}. Use 'cpu'.")
        devices = getattr(torch, device_type)
        if devices.is_initialized() and torch.distributed.is_initialized():
            return  # whoever started the process group has chosen, as torch's own DeviceMesh assumes
        count = devices.device_count()
        if count == 1 and os.environ.get(_VISIBLE[device_type]) and "SLURM_PROCID" in os.environ:
            local_rank = 0  # Slurm can show each task only its own
        if local_rank >= count:
            raise RuntimeError(
                f"Local rank {local_rank} has no '{device_type}' device: this host shows {count}. Start one rank per "
                f"device, or check {_VISIBLE[device_type]}."
            )
        devices.set_device(local_rank)

    def synchronize(self, device_type: str) -> None:
        getattr(torch, device_type).synchronize()

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def rng_state(self) -> dict[str, bytes]:
        return {kind: _generator(kind).get_rng_state().numpy().tobytes() for kind in devices_in_use()}

    def set_rng_state(self, state: Mapping[str, bytes]) -> None:
        for kind, data in state.items():
            _generator(kind).set_rng_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def repeatable_draws(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def offload(self, tensor: Tensor) -> _Offloaded | None:
        if tensor.is_leaf or type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return None
        return _Offloaded(tensor.detach()) if tensor.nbytes == tensor.untyped_storage().nbytes() > 0 else None


class _Offloaded:
    """Both copies run on one side stream, which orders them. On the CPU, torch's streams do nothing."""

    def __init__(self, tensor: Tensor) -> None:
        self.device = tensor.device
        self.back: Tensor | None = None
        self.api, self.side = getattr(torch, tensor.device.type), _side_stream(tensor.device)
        self.host = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, pin_memory=not tensor.is_cpu)
        self._copy(self.host, tensor, on_device=tensor)

    def prefetch(self) -> None:
        if self.back is None:
            host = self.host
            self.back = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device=self.device)
            self.arrived = self._copy(self.back, host, on_device=self.back)

    def reload(self) -> Tensor:
        self.prefetch()
        back, self.back = self.back, None
        assert back is not None
        self.arrived.wait(self.api.current_stream(self.device))
        return back

    def _copy(self, target: Tensor, source: Tensor, on_device: Tensor) -> Any:
        self.side.wait_stream(self.api.current_stream(self.device))
        with self.api.stream(self.side):
            target.copy_(source, non_blocking=True)
        if not on_device.is_cpu:
            on_device.record_stream(self.side)  # its memory is not handed out again before the copy ends
        done = self.api.Event()
        done.record(self.side)
        return done


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cpu.Stream() if device.type == "cpu" else getattr(torch, device.type).Stream(device)


def devices_in_use() -> list[str]:
    return ["cpu", *[kind for kind in _VISIBLE if kind in vars(torch) and getattr(torch, kind).is_initialized()]]


def _generator(device_type: str) -> ModuleType:
    return torch if device_type == "cpu" else vars(torch)[device_type]
