"""HCCL by way of mint.distributed."""

from __future__ import annotations

import itertools
import math
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from mindspore import Tensor, mint

from hyper_parallel.platform.api import Link, Shape
from hyper_parallel.platform.common.device_driver import TIMEOUT_MARGIN, Driver
from hyper_parallel.platform.common.device_link import DeviceLink
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.device import MindSporeDevice
from hyper_parallel.platform.mindspore.memory import NATIVE_DTYPES, MindSporeMemory
from hyper_parallel.platform.mindspore.ops import MindSporeOps
from hyper_parallel.transport.arrays import ReduceOp
from hyper_parallel.transport.world import World

_MEMORY, _OPS = MindSporeMemory(), MindSporeOps()


def device_link(world: World, device_type: str, distributed: Any = mint.distributed) -> Link[Tensor]:
    return DeviceLink(world, MindSporeDriver(distributed, device_type), _MEMORY, _OPS, MindSporeDevice())


class MindSporeDriver(Driver[Tensor]):
    def _start(self, world: World, meet: Callable[[int], tuple[str, int]]) -> None:
        timeout = timedelta(seconds=world.monitor.timeout + TIMEOUT_MARGIN)
        host, port = meet(_free_port() if world.rank == 0 else 0)
        store = self._dist.TCPStore(host, port, world.size, is_master=world.rank == 0, timeout=timeout)
        self._dist.init_process_group("hccl", timeout=timeout, world_size=world.size, rank=world.rank, store=store)

    def communicator(self, ranks: list[int], key: int, timeout: float) -> Any:
        name = self._dist.new_group(ranks)
        if not name:  # it logs its error and returns ""
            raise RuntimeError(f"MindSpore could not make a group of ranks {ranks}. Its warning above says why")
        return name

    def drain(self) -> None:
        private.synchronize()  # mint.distributed cannot break off a collective

    def close(self) -> None:
        """Leave HCCL to MindSpore's exit handler. Groups go by their ranks, so the user may be sharing ours."""

    def empty(self, count: int, dtype: str) -> Tensor:
        return _MEMORY.empty((count,), dtype, self.device_type)

    def reinterpret(self, flat: Tensor, dtype: str) -> Tensor:
        # Changing the dtype of a view of a scalar segfaults.
        return (_MEMORY.copy(flat) if flat.size == 1 else flat).view(NATIVE_DTYPES[dtype])

    def join_columns(self, matrix: Tensor, parts: Sequence[Tensor]) -> None:
        if len({part.dtype for part in parts}) > 1:
            parts = [_OPS.cast(part, _MEMORY.dtype_name(matrix)) for part in parts]
        _MEMORY.write(matrix, parts[0] if len(parts) == 1 else _OPS.cat(parts, 1))

    def split_columns(self, matrix: Tensor, parts: Sequence[Tensor]) -> None:
        widths = [part.size // matrix.shape[0] for part in parts]
        for part, start, width in zip(parts, itertools.accumulate(widths, initial=0), widths):
            _MEMORY.write(part, mint.narrow(matrix, 1, start, width))

    def scale(self, tensors: Sequence[Tensor], factor: float) -> None:
        for tensor in tensors:
            _MEMORY.write(
                tensor, (tensor if tensor.dtype != NATIVE_DTYPES["bfloat16"] else _OPS.cast(tensor, "float32")) * factor
            )

    def shaped(self, flat: Tensor, shape: Shape) -> Tensor:
        view = _MEMORY.alias(flat, shape)
        # Autograd saves a private copy of a partial view, which resharding could not free.
        return view.data if math.prod(shape) == flat.size else _MEMORY.copy(view)

    def _op(self, op: ReduceOp) -> Any:
        return op


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
