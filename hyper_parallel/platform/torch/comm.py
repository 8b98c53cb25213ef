"""NCCL, and HCCL through torch_npu, by way of torch.distributed."""

from __future__ import annotations

import contextlib
import math
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.platform.api import Link, Shape
from hyper_parallel.platform.common.device_driver import TIMEOUT_MARGIN, Driver
from hyper_parallel.platform.common.device_link import DeviceLink
from hyper_parallel.platform.torch import private
from hyper_parallel.platform.torch.memory import NATIVE_DTYPES, TorchMemory
from hyper_parallel.platform.torch.ops import TorchOps
from hyper_parallel.transport.api import Wait
from hyper_parallel.transport.arrays import ReduceOp
from hyper_parallel.transport.world import World

_LIBRARIES = {"cuda": "nccl", "npu": "hccl", "cpu": "gloo"}
# torch 2.13 warns about the old names, and earlier versions lack the new ones.
_NEW_NAMES = {"all_gather_into_tensor": "all_gather_single", "reduce_scatter_tensor": "reduce_scatter_single"}


def device_link(world: World, device_type: str, distributed: Any = torch.distributed) -> Link[Tensor]:
    return DeviceLink(world, TorchDriver(distributed, device_type), TorchMemory(), TorchOps())


class TorchDriver(Driver[Tensor]):
    def __init__(self, distributed: Any, device_type: str) -> None:
        super().__init__(distributed, device_type)
        self._library, self._devices = _LIBRARIES[device_type], getattr(torch, device_type)
        # Each thread has a current device of its own, and backward and `drain` run on other threads.
        self._device = torch.device(
            "cpu" if device_type == "cpu" else f"{device_type}:{self._devices.current_device()}"
        )
        self._communicators: list[Any] = []
        self._started = False

    def _start(self, world: World, meet: Callable[[int], tuple[str, int]]) -> None:
        timeout = timedelta(seconds=world.monitor.timeout + TIMEOUT_MARGIN)
        if world.rank == 0:
            # Left to itself the store would listen on every interface, even for one host.
            listener = socket.create_server(("127.0.0.1" if world.one_host else "", 0))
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

    def empty(self, count: int, dtype: str) -> Tensor:
        return torch.empty(count, dtype=NATIVE_DTYPES[dtype], device=self._device)

    def reinterpret(self, flat: Tensor, dtype: str) -> Tensor:
        # A tensor of one element counts as contiguous with any stride, but `view` wants 1.
        return flat.resolve_conj().as_strided(flat.shape, (1,)).view(NATIVE_DTYPES[dtype])

    def split_columns(self, matrix: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        parts = [matrix.new_empty((matrix.shape[0], width)) for width in widths]
        torch.split_with_sizes_copy(matrix, list(widths), dim=1, out=parts)  # one kernel on CUDA
        return parts

    def shaped(self, flat: Tensor, shape: Shape) -> Tensor:
        return flat[: math.prod(shape)].view(shape).detach()

    def _op(self, op: ReduceOp) -> Any:
        return getattr(self._dist.ReduceOp, op.upper())

    def _call(self, name: str) -> Any:
        return getattr(self._dist, _NEW_NAMES[name], None) or getattr(self._dist, name)

    def _waiter(self, works: Sequence[Any], buffers: Sequence[Tensor]) -> Wait:
        wait, held, launched_on = super()._waiter(works, buffers), list(buffers), self._devices.current_stream()

        def wait_on_any_stream() -> None:
            # A freed buffer goes back to the stream that made it, which has not waited.
            if (stream := self._devices.current_stream()) != launched_on:
                for buffer in held:
                    buffer.record_stream(stream)
            wait()
            held.clear()

        return wait_on_any_stream
