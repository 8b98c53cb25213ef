"""Devices on MindSpore."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import mindspore
import numpy as np
from mindspore import Tensor, mint

from hyper_parallel.platform.api.device import SHARING, Stream
from hyper_parallel.platform.common.streams import HOST_STREAM, SideCopy
from hyper_parallel.platform.mindspore import draws, private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory

_MEMORY = MindSporeMemory()


class MindSporeDevice:
    def available(self) -> list[str]:
        # Ascend is the default target wherever it works, and a process has one target for good.
        return ["npu", "cpu"] if mindspore.get_current_device().device_target == "Ascend" else ["cpu"]

    def count(self, device_type: str) -> int:
        if device_type not in self.available():
            return 0
        return 1 if device_type == "cpu" else mindspore.device_context.ascend.device_count()

    def name(self, device_type: str) -> str:
        return device_type

    def total_memory(self, device_type: str) -> int:
        # MindSpore has deprecated its only call that gives an NPU's.
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if device_type == "cpu" else 0

    def select(self, device_type: str, local_rank: int) -> None:
        if device_type == "cuda":
            raise RuntimeError("The MindSpore backend has no 'cuda' device. Use 'npu' or 'cpu', or the torch backend.")
        if device_type not in self.available():
            raise RuntimeError(
                f"MindSpore finds no '{device_type}' device here: 'npu' needs Ascend's CANN and an NPU. Use 'cpu'."
            )
        if device_type == "cpu" or mint.distributed.is_initialized():
            return  # whoever started HCCL has chosen
        count = self.count(device_type)
        if local_rank >= count:
            raise RuntimeError(
                f"Local rank {local_rank} has no 'npu' device: this host shows {count}. Start one rank per device, "
                f"or check ASCEND_RT_VISIBLE_DEVICES. To try a layout on fewer devices, set {SHARING}=1."
            )
        try:
            mindspore.set_device("Ascend", local_rank)
        except RuntimeError as error:
            if mindspore.get_current_device().device_id != local_rank:
                raise RuntimeError(
                    f"MindSpore has already started on another NPU than this rank's ({local_rank}). Call "
                    "hyper_parallel.init_process_group('hccl') before making any tensor or Cell."
                ) from error

    def synchronize(self, device_type: str) -> None:
        private.synchronize()

    def current_stream(self, device_type: str) -> Stream:
        return HOST_STREAM if device_type == "cpu" else cast(Stream, mindspore.runtime.current_stream())

    def side_stream(self, device_type: str, name: str) -> Stream:
        return HOST_STREAM if device_type == "cpu" else _side_stream(name)

    def use_stream(self, stream: Any) -> AbstractContextManager[object]:
        return contextlib.nullcontext() if stream is HOST_STREAM else mindspore.runtime.StreamCtx(stream)

    def upload(self, tensor: Tensor, device_type: str) -> Tensor:
        needs_gradient = isinstance(tensor, mindspore.Parameter) or private.requires_grad(tensor)  # an op will move it
        stays = needs_gradient or device_type in ("cpu", _MEMORY.device_of(tensor))
        return tensor if stays else _MEMORY.copy(tensor, device_type)

    def copy_async(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            if not source.size:
                continue
            device, source = _MEMORY.device_of(source), _MEMORY.contiguous(source)
            if device == _MEMORY.device_of(target):
                _MEMORY.write(target, source)
            elif target.dtype == source.dtype:
                with private.no_grad():
                    target.data.copy_(source, non_blocking=True)
            else:  # the cast runs on the device
                step = _MEMORY.empty(source.shape, _MEMORY.dtype_name(source if device == "cpu" else target), "npu")
                self.copy_async([step, target], [source, step])

    def manual_seed(self, seed: int) -> None:
        mindspore.set_seed(seed)  # for initializers and the older ops
        mindspore.manual_seed(seed)

    def rng_state(self) -> dict[str, bytes]:
        return dict.fromkeys(self.available(), _MEMORY.to_numpy(mindspore.get_rng_state()).tobytes())  # it has one

    def set_rng_state(self, state: Mapping[str, bytes]) -> None:
        for data in set(state.values()):
            mindspore.set_rng_state(Tensor(np.frombuffer(data, np.uint8)))

    def repeatable_draws(self) -> AbstractContextManager[object]:
        return draws.repeatable()

    def seeded_draws(self, seed: int) -> AbstractContextManager[object]:
        return draws.seeded(seed)

    def offload(self, tensor: Tensor) -> _OnHost | _Offloaded | None:
        if private.is_leaf(tensor) or not tensor.is_contiguous() or tensor.storage_offset() or not tensor.size:
            return None
        if tensor.untyped_storage().nbytes() > tensor.nbytes + 1024:  # the allocator rounds sizes up
            return None
        return _OnHost(tensor) if _MEMORY.device_of(tensor) == "cpu" else _Offloaded(self, tensor.data)


class _OnHost:
    def __init__(self, tensor: Tensor) -> None:
        self.host = _MEMORY.copy(tensor)

    def prefetch(self) -> None:
        pass  # the CPU has no second stream, and nothing has to move

    def reload(self) -> Tensor:
        return self.host


class _Offloaded:
    """Both copies run on one side stream, which orders them."""

    # MindSpore has no `record_stream`: a copy holds its tensors until the next one starts.
    _last: SideCopy[Tensor] | None = None

    def __init__(self, devices: MindSporeDevice, tensor: Tensor) -> None:
        self.devices, self.host = devices, _MEMORY.empty(tensor.shape, _MEMORY.dtype_name(tensor), "cpu", pinned=True)
        self.returning: SideCopy[Tensor] | None = None
        self._copy(self.host, tensor)

    def prefetch(self) -> None:
        if self.returning is None:
            self.returning = self._copy(_MEMORY.empty(self.host.shape, _MEMORY.dtype_name(self.host), "npu"), self.host)

    def reload(self) -> Tensor:
        self.prefetch()
        returning, self.returning = self.returning, None
        assert returning
        return returning.join()[0]

    def _copy(self, target: Tensor, source: Tensor) -> SideCopy[Tensor]:
        if _Offloaded._last:
            _Offloaded._last.join()
        _Offloaded._last = SideCopy(self.devices, "npu", "swap", [target], [source])
        return _Offloaded._last


@functools.cache
def _side_stream(name: str) -> Stream:
    return cast(Stream, mindspore.runtime.Stream())
