"""Drives NCCL or HCCL through a distributed module. torch's and MindSpore's agree on most of their calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple

from hyper_parallel.platform.api import Shape, T
from hyper_parallel.platform.api.device import Stream
from hyper_parallel.transport.api import Wait
from hyper_parallel.transport.arrays import ReduceOp
from hyper_parallel.transport.world import World

# The library's own clock runs this much longer than ours, whose error names the missing ranks.
TIMEOUT_MARGIN = 60.0


class Transfer(NamedTuple):
    is_send: bool
    rank: int  # global
    tensor: Any


class Driver(ABC, Generic[T]):
    """Buffers are flat and contiguous. A communicator orders its ranks by their global number.

    On hardware the function that a call returns does not block the host: it makes the current stream wait.
    """

    def __init__(self, distributed: Any, device_type: str) -> None:
        self.device_type = device_type
        self._dist = distributed

    def start(self, world: World, meet: Callable[[int], tuple[str, int]]) -> None:
        """Adopt the running library, or start it. `meet` turns rank 0's port into an address that all ranks know."""
        if not self._dist.is_initialized():
            self._start(world, meet)
        theirs = self._dist.get_rank(), self._dist.get_world_size()
        if theirs != (world.rank, world.size):
            raise RuntimeError(
                f"The framework's process group makes this rank {theirs[0]} of {theirs[1]}, but hyper_parallel's "
                f"makes it {world.rank} of {world.size}. Start both from the same launcher, or only one of them."
            )

    def coalesces(self, communicator: object) -> bool:
        """Whether the buffers of a call share one launch."""
        return False

    def own_piece(self, output: T, index: int, size: int) -> T | None:
        """The part of a gather's output that can serve as its input, if the library gathers in place."""
        return None

    def all_gather(self, communicator: object, outputs: Sequence[T], pieces: Sequence[T]) -> list[Wait]:
        call = self._call("all_gather_into_tensor")
        return [self._waiter([call(*pair, group=communicator, async_op=True)], pair) for pair in zip(outputs, pieces)]

    def reduce_scatter(
        self, communicator: object, outputs: Sequence[T], wholes: Sequence[T], op: ReduceOp
    ) -> list[Wait]:
        call = partial(self._call("reduce_scatter_tensor"), op=self._op(op), group=communicator, async_op=True)
        return [self._waiter([call(*pair)], pair) for pair in zip(outputs, wholes)]

    def all_reduce(self, communicator: object, buffers: Sequence[T], op: ReduceOp) -> list[Wait]:
        call = partial(self._dist.all_reduce, op=self._op(op), group=communicator, async_op=True)
        return [self._waiter([call(buffer)], [buffer]) for buffer in buffers]

    def broadcast(self, communicator: object, buffer: T, source: int) -> Wait:
        return self._waiter([self._dist.broadcast(buffer, source, group=communicator, async_op=True)], [buffer])

    def all_to_all(self, communicator: object, output: T, whole: T, received: list[int], sent: list[int]) -> Wait:
        work = self._dist.all_to_all_single(output, whole, received, sent, group=communicator, async_op=True)
        return self._waiter([work], [output, whole])

    def exchange(self, communicator: object, transfers: Sequence[Transfer]) -> Wait:
        dist = self._dist
        batch = [dist.P2POp(dist.isend if t.is_send else dist.irecv, t.tensor, t.rank, communicator) for t in transfers]
        return self._waiter(dist.batch_isend_irecv(batch), [transfer.tensor for transfer in transfers])

    def lend(self, buffers: Sequence[T], home: Stream) -> None:
        """If the current stream is not `home`, keep `home` from reusing these while it needs them, if possible."""

    def _call(self, name: str) -> Any:
        return getattr(self._dist, name)

    def _waiter(self, works: Sequence[Any], buffers: Sequence[T]) -> Wait:
        held = list(buffers)  # the library reads and writes them on its own stream

        def wait() -> None:
            for work in works:
                work.wait()
            held.clear()

        return wait

    @abstractmethod
    def _start(self, world: World, meet: Callable[[int], tuple[str, int]]) -> None: ...

    @abstractmethod
    def _op(self, op: ReduceOp) -> object: ...

    @abstractmethod
    def communicator(self, ranks: list[int], key: int, timeout: float) -> object:
        """A new one among sorted ranks. Only they call, with a `key` that no other communicator has had."""

    @abstractmethod
    def drain(self) -> None:
        """From another thread, after a failure: break off what can be, and return once the device is idle."""

    @abstractmethod
    def close(self) -> None:
        """Destroy the communicators, and stop the library unless it was adopted."""

    @abstractmethod
    def empty(self, count: int, dtype: str) -> T: ...

    @abstractmethod
    def reinterpret(self, flat: T, dtype: str) -> T:
        """The same bytes as another dtype."""

    @abstractmethod
    def join_columns(self, matrix: T, parts: Sequence[T]) -> None:
        """Fill a matrix with runs of columns, from any dtype."""

    @abstractmethod
    def split_columns(self, matrix: T, parts: Sequence[T]) -> None:
        """Fill flat tensors with its runs of columns. They have its dtype, unless it has one row."""

    @abstractmethod
    def scale(self, tensors: Sequence[T], factor: float) -> None:
        """In place."""

    @abstractmethod
    def shaped(self, flat: T, shape: Shape) -> T:
        """The first elements in a shape, fit to stand in for a weight."""
