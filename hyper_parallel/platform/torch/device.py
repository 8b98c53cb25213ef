"""Devices on torch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from hyper_parallel.platform.api.device import SHARING, Event, Stream
from hyper_parallel.platform.common.streams import HOST_STREAM, fork
from hyper_parallel.platform.torch import private

_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
_NEEDS = {"cuda": "a CUDA build of torch and a GPU", "npu": "the `npu` extra, Ascend's CANN and an NPU"}
_MOST_STAGED = 1 << 26  # bytes. torch never gives page-locked memory back, so a whole weight takes none


class TorchDevice:
    def available(self) -> list[str]:
        found = [kind for kind in _VISIBLE if hasattr(torch, kind) and getattr(torch, kind).is_available()]
        return [*found, "cpu"]

    def count(self, device_type: str) -> int:
        return int(getattr(torch, device_type).device_count()) if device_type in self.available() else 0

    def name(self, device_type: str) -> str:
        return torch.cuda.get_device_name() if device_type == "cuda" else device_type

    def total_memory(self, device_type: str) -> int:
        if device_type == "cpu":
            return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        devices = getattr(torch, device_type)
        return int(devices.get_device_properties(devices.current_device()).total_memory)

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
                f"device, or check {_VISIBLE[device_type]}. To try a layout on fewer devices, set {SHARING}=1."
            )
        devices.set_device(local_rank)

    def synchronize(self, device_type: str) -> None:
        getattr(torch, device_type).synchronize()

    def current_stream(self, device_type: str) -> Stream:
        return HOST_STREAM if device_type == "cpu" else cast(Stream, getattr(torch, device_type).current_stream())

    def side_stream(self, device_type: str, name: str) -> Stream:
        if device_type == "cpu":
            return HOST_STREAM
        return _side_stream(device_type, getattr(torch, device_type).current_device(), name)

    def use_stream(self, stream: Any) -> AbstractContextManager[object]:
        if stream is HOST_STREAM:
            return contextlib.nullcontext()
        return cast(AbstractContextManager[object], getattr(torch, stream.device.type).stream(stream))

    def upload(self, tensor: Tensor, device_type: str) -> Tensor:
        return tensor if device_type == "cpu" else upload(tensor, device_type)

    def copy_async(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        alike: dict[object, list[tuple[Tensor, Tensor]]] = {}
        with private.disable_subclasses():
            for target, source in zip(targets, sources, strict=True):
                target, source = target.detach(), source.detach()
                if target.is_cpu != source.is_cpu and (target.is_cpu or target.dtype is source.dtype):
                    target.copy_(source.to(target.dtype), non_blocking=True)
                else:  # across the bus, a cast would run on the host
                    source = source.to(target.device, non_blocking=True)
                    alike.setdefault((target.dtype, source.dtype), []).append((target, source))
            for pairs in alike.values():
                if len(pairs) == 1:
                    pairs[0][0].copy_(pairs[0][1])
                else:
                    private.foreach_copy_(*map(list, zip(*pairs)))

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def rng_state(self) -> dict[str, bytes]:
        return {kind: _generator(kind).get_rng_state().numpy().tobytes() for kind in devices_in_use()}

    def set_rng_state(self, state: Mapping[str, bytes]) -> None:
        for kind, data in state.items():
            _generator(kind).set_rng_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def repeatable_draws(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def seeded_draws(self, seed: int) -> AbstractContextManager[object]:
        for kind in devices_in_use():
            (torch.default_generator if kind == "cpu" else _generator(kind)).manual_seed(seed)
        return contextlib.nullcontext()

    def offload(self, tensor: Tensor) -> _Offloaded | None:
        if tensor.is_leaf or type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return None
        return _Offloaded(self, tensor.detach()) if tensor.nbytes == tensor.untyped_storage().nbytes() > 0 else None


class _Offloaded:
    """Both copies run on one side stream, which orders them."""

    def __init__(self, devices: TorchDevice, tensor: Tensor) -> None:
        self.devices, self.device = devices, tensor.device
        self.back: Tensor | None = None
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
        self.devices.current_stream(self.device.type).wait_event(self.arrived)
        return back

    def _copy(self, target: Tensor, source: Tensor, on_device: Tensor) -> Event:
        with fork(self.devices, self.device.type, "swap"):
            target.copy_(source, non_blocking=True)
            side = self.devices.current_stream(self.device.type)
        if not on_device.is_cpu:
            on_device.record_stream(cast(Any, side))  # nothing joins this stream in forward
        return side.record_event()


@functools.cache
def _side_stream(device_type: str, index: int, name: str) -> Stream:
    # Above the computation, or its short copies would queue behind long matmuls, and the collectives behind them.
    return cast(Stream, getattr(torch, device_type).Stream(index, priority=-1))


def upload(tensor: Tensor, device_type: str) -> Tensor:
    is_plain = tensor.is_cpu and type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not (is_plain and 0 < tensor.nbytes <= _MOST_STAGED):
        return tensor.to(device_type)
    # Even if it is pinned already, since its owner may write to it. torch keeps this copy until the device has read it.
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor).to(device_type, non_blocking=True)


def devices_in_use() -> list[str]:
    return ["cpu", *[kind for kind in _VISIBLE if kind in vars(torch) and getattr(torch, kind).is_initialized()]]


def _generator(device_type: str) -> ModuleType:
    return torch if device_type == "cpu" else vars(torch)[device_type]
