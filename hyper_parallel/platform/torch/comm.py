"""NCCL, and HCCL through torch_npu, by way of torch.distributed."""

from __future__ import annotations

import contextlib
import math
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor

from hyper_parallel.platform.api import Group, Link, Shape
from hyper_parallel.platform.api.device import Stream
from hyper_parallel.platform.common.device_driver import TIMEOUT_MARGIN, Driver
from hyper_parallel.platform.common.device_link import DeviceLink
from hyper_parallel.platform.torch import private
from hyper_parallel.platform.torch.device import TorchDevice
from hyper_parallel.platform.torch.memory import NATIVE_DTYPES, TorchMemory
from hyper_parallel.platform.torch.ops import TorchOps
from hyper_parallel.transport.api import Wait
from hyper_parallel.transport.arrays import ReduceOp
from hyper_parallel.transport.world import World

LIBRARIES = {"cuda": "nccl", "npu": "hccl", "cpu": "gloo"}
# torch 2.13 warns about the old names, and earlier versions lack the new ones.
_NEW_NAMES = {"all_gather_into_tensor": "all_gather_single", "reduce_scatter_tensor": "reduce_scatter_single"}
_DEVICE = TorchDevice()


def device_link(world: World, device_type: str, distributed: Any = torch.distributed) -> Link[Tensor]:
    return DeviceLink(world, TorchDriver(distributed, device_type), TorchMemory(), TorchOps(), _DEVICE)


def native_group(group: Group[Tensor], world: World) -> Group[Tensor]:
    if not torch.distributed.is_available():
        return group
    from hyper_parallel.platform.torch.process_group import TorchGroup

    return cast("Group[Tensor]", TorchGroup(group, world))


class TorchDriver(Driver[Tensor]):
    def __init__(self, distributed: Any, device_type: str) -> None:
        super().__init__(distributed, device_type)
        self._library, self._devices = LIBRARIES[device_type], getattr(torch, device_type)
        # Each thread has a current device of its own, and backward and `drain` run on other threads.
        self._device = torch.device(
            "cpu" if device_type == "cpu" else f"{device_type}:{self._devices.current_device()}"
        )
        self._communicators: list[Any] = []
        self._started = False

    def _start(self, world: World, meet: Callable[[int], tuple[str, int]]) -> None:
        timeout = timedelta(seconds=world.monitor.timeout + TIMEOUT_MARGIN)
        if world.rank == 0:
            # Left to itself the store would listen on every interface, and not just the one that we announce.
            listener = socket.create_server((world.monitor.own_address, 0))
            host, port = meet(listener.getsockname()[1])
            store = self._dist.TCPStore(
                host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        else:
            store = self._dist.TCPStore(*meet(0), is_master=False, timeout=timeout)
        self._dist.init_process_group(
            self._library, timeout=timeout, world_size=world.size, rank=world.rank, store=store
        )
        self._started = True

    def communicator(self, ranks: list[int], key: int, timeout: float) -> Any:
        if len(ranks) < self._dist.get_world_size() and os.environ.get("TORCH_DIST_INIT_BARRIER") == "1":
            raise ValueError("TORCH_DIST_INIT_BARRIER=1 makes a new group wait for ranks outside it. Unset it.")
        with self._members_only(key):
            communicator = self._dist.new_group(ranks, timeout=timedelta(seconds=timeout), backend=self._library)
        self._communicators.append(communicator)
        return communicator

    @contextlib.contextmanager
    def _members_only(self, key: int) -> Iterator[None]:
        """Let `new_group` do without the other ranks.

        torch names a group by a count that all ranks must share, even with `use_local_synchronization`, so we lend
        it ours. And it would split the group off a default group that is bound to a device, which all must join in.
        """
        state, default = private.group_registry(self._dist), self._dist.group.WORLD
        count, bound = state.group_count, default.bound_device_id
        state.group_count, default.bound_device_id = key, None
        try:
            yield
        finally:
            state.group_count, default.bound_device_id = count, bound

    def drain(self) -> None:
        self._devices.set_device(self._device)
        for communicator in list(self._communicators):
            if self.device_type == "npu":
                private.abort_hccl(communicator, self._device, "the ranks have failed")
            else:
                communicator.abort()
        self._devices.synchronize(self._device)

    def close(self) -> None:
        if not self._dist.is_initialized():
            return
        for communicator in [None] if self._started else self._communicators:
            with contextlib.suppress(ValueError):  # the user has destroyed it, and started another default group
                self._dist.destroy_process_group(communicator)

    def coalesces(self, communicator: Any) -> bool:
        return private.can_coalesce(communicator, self._device)

    def own_piece(self, output: Tensor, index: int, size: int) -> Tensor:
        return output.view(size, -1)[index]

    def all_gather(self, communicator: object, outputs: Sequence[Tensor], pieces: Sequence[Tensor]) -> list[Wait]:
        if len(pieces) < 2 or not self.coalesces(communicator):
            return super().all_gather(communicator, outputs, pieces)
        names = "all_gather_single_coalesced", "allgather_into_tensor_coalesced"
        return self._coalesced(communicator, names, self._options("Allgather"), outputs, pieces)

    def reduce_scatter(
        self, communicator: object, outputs: Sequence[Tensor], wholes: Sequence[Tensor], op: ReduceOp
    ) -> list[Wait]:
        if len(wholes) < 2 or not self.coalesces(communicator):
            return super().reduce_scatter(communicator, outputs, wholes, op)
        names = "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"
        return self._coalesced(communicator, names, self._options("ReduceScatter", op), outputs, wholes)

    def all_reduce(self, communicator: object, buffers: Sequence[Tensor], op: ReduceOp) -> list[Wait]:
        if len(buffers) < 2 or not self.coalesces(communicator):
            return super().all_reduce(communicator, buffers, op)
        return self._coalesced(communicator, ["allreduce_coalesced"], self._options("AllreduceCoalesced", op), buffers)

    def lend(self, buffers: Sequence[Tensor], home: Stream) -> None:
        if (stream := _DEVICE.current_stream(self.device_type)) != home:
            for buffer in buffers:
                if not buffer.is_cpu:
                    buffer.record_stream(cast(Any, stream))

    def empty(self, count: int, dtype: str) -> Tensor:
        return torch.empty(count, dtype=NATIVE_DTYPES[dtype], device=self._device)

    def reinterpret(self, flat: Tensor, dtype: str) -> Tensor:
        # A tensor of one element counts as contiguous with any stride, but `view` wants 1.
        return flat.resolve_conj().as_strided(flat.shape, (1,)).view(NATIVE_DTYPES[dtype])

    def join_columns(self, matrix: Tensor, parts: Sequence[Tensor]) -> None:
        if len(matrix) == 1:
            _DEVICE.copy_async(matrix.split_with_sizes([part.shape[1] for part in parts], 1), parts)
            return
        if len({part.dtype for part in parts}) > 1:
            parts = [part.to(matrix.dtype) for part in parts]
        private.chunk_cat(parts, 0, len(matrix), out=matrix)  # on CUDA one kernel, which also widens

    def split_columns(self, matrix: Tensor, parts: Sequence[Tensor]) -> None:
        widths = [len(part) // len(matrix) for part in parts]
        if len(matrix) == 1:
            _DEVICE.copy_async(parts, matrix[0].split_with_sizes(widths))
        else:
            torch.split_with_sizes_copy(matrix, widths, dim=1, out=[part.view(len(matrix), -1) for part in parts])

    def scale(self, tensors: Sequence[Tensor], factor: float) -> None:
        private.foreach_mul_(tensors, factor)

    def shaped(self, flat: Tensor, shape: Shape) -> Tensor:
        return flat[: math.prod(shape)].view(shape).detach()

    def _op(self, op: ReduceOp) -> Any:
        return getattr(self._dist.ReduceOp, op.upper())

    def _call(self, name: str) -> Any:
        return getattr(self._dist, _NEW_NAMES[name], None) or getattr(self._dist, name)

    def _coalesced(self, communicator: Any, names: Sequence[str], options: Any, *lists: Sequence[Tensor]) -> list[Wait]:
        """One launch for each dtype."""
        call, waits = next(getattr(communicator, name) for name in names if hasattr(communicator, name)), []
        options.asyncOp = True
        for dtype in dict.fromkeys(buffer.dtype for buffer in lists[0]):
            alike = [[buffer for buffer in buffers if buffer.dtype is dtype] for buffers in lists]
            waits.append(self._waiter([call(*alike, options)], [buffer for buffers in alike for buffer in buffers]))
        return waits

    def _options(self, name: str, op: ReduceOp | None = None) -> Any:
        options = private.collective_options(self._dist, name)
        if op:
            options.reduceOp = self._op(op)
        return options
