"""Groups of CPU tensors: a host transport works straight on their memory, with no framework op."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Generic

from hyper_parallel.platform.api import Group, Incoming, Memory, Shape, T
from hyper_parallel.platform.common.group_base import GroupBase
from hyper_parallel.transport.api import Message, Wait
from hyper_parallel.transport.arrays import DTYPES, Array, ReduceOp
from hyper_parallel.transport.pool import POOL
from hyper_parallel.transport.world import World


class HostLink(Generic[T]):
    def __init__(self, world: World, memory: Memory[T]) -> None:
        self._world, self._memory = world, memory
        self._messages: Counter[tuple[int, int]] = Counter()
        world.transport()

    def group(self, ranks: tuple[int, ...], name: str) -> Group[T]:
        return HostGroup(self._world, ranks, name, self._memory, self._messages)


class HostGroup(GroupBase[T]):
    def __init__(
        self, world: World, ranks: tuple[int, ...], name: str, memory: Memory[T], messages: Counter[tuple[int, int]]
    ) -> None:
        super().__init__(world, ranks, name, "cpu", memory)
        self._monitor, self._transport = world.monitor, world.transport()
        self._ledger = self._monitor.ledger(ranks)
        self._channel = self._transport.channel(ranks)
        self._messages = messages  # how many have gone from one global rank to another
        self._others = [(index, rank) for index, rank in enumerate(ranks) if index != self.index]

    def all_gather(self, pieces: Sequence[T], shapes: Sequence[Shape], doing: str) -> Callable[[], list[T]]:
        inputs = self._arrays(pieces, doing)
        results, outputs = _allocate(shapes, inputs)
        self._check_pieces([a.size for a in inputs], [a.size for a in outputs], doing)
        self._count(sum([a.nbytes for a in inputs]) * (self.size - 1))
        tag = self._tag(doing, inputs)
        return self._start(doing, pieces, results, lambda: self._channel.all_gather(inputs, outputs, tag))

    def reduce_scatter(
        self, wholes: Sequence[T], shapes: Sequence[Shape], doing: str, op: ReduceOp = "sum", scale: float = 1.0
    ) -> Callable[[], list[T]]:
        inputs = self._arrays(wholes, doing)
        results, outputs = _allocate(shapes, inputs)
        self._check_pieces([a.size for a in outputs], [a.size for a in inputs], doing)
        self._count(sum([a.nbytes for a in outputs]) * (self.size - 1))
        tag = self._tag(doing, outputs)
        return self._start(
            doing, wholes, results, lambda: self._channel.reduce_scatter(inputs, outputs, op, scale, tag)
        )

    def all_reduce(
        self, tensors: Sequence[T], doing: str, op: ReduceOp = "sum", scale: float = 1.0
    ) -> Callable[[], list[T]]:
        inputs = self._arrays(tensors, doing)
        results, outputs = _allocate([tensor.shape for tensor in tensors], inputs)
        self._count(2 * sum([a.nbytes for a in inputs]) * (self.size - 1) // self.size)
        tag = self._tag(doing, inputs)
        return self._start(doing, tensors, results, lambda: self._channel.all_reduce(inputs, outputs, op, scale, tag))

    def broadcast(self, tensors: Sequence[T], source: int, doing: str) -> Callable[[], list[T]]:
        self._check_peers([source], may_be_self=True)
        inputs = self._arrays(tensors, doing)
        results, outputs = _allocate([tensor.shape for tensor in tensors], inputs)
        tag = self._tag(doing, inputs)
        sends, receives = [], []
        for number, (array, output) in enumerate(zip(inputs, outputs)):
            if source == self.index:
                output[:] = array
                sends += [Message(rank, array, tag + number) for _, rank in self._others]
            else:
                receives.append(Message(self.ranks[source], output, tag + number))
        return self._send(doing, tensors, results, sends, receives, self.ranks)

    def all_to_all(
        self, tensor: T, send_rows: Sequence[int], receive_rows: Sequence[int], doing: str
    ) -> Callable[[], list[T]]:
        row = self._check_rows(tensor.shape, send_rows, receive_rows)
        inputs = self._arrays([tensor], doing)
        results, outputs = _allocate([(sum(receive_rows), *tensor.shape[1:])], inputs)
        outgoing, incoming = _runs(inputs[0], send_rows, row), _runs(outputs[0], receive_rows, row)
        incoming[self.index][:] = outgoing[self.index]
        tag = self._ledger.note(doing, row * inputs[0].itemsize)
        sends = [Message(rank, outgoing[index], tag) for index, rank in self._others]
        receives = [Message(rank, incoming[index], tag) for index, rank in self._others]
        return self._send(doing, [tensor], results, sends, receives, self.ranks)

    def exchange(
        self, sends: Sequence[tuple[int, T]], receives: Sequence[Incoming], doing: str
    ) -> Callable[[], list[T]]:
        peers = sorted({peer for peer, _ in sends} | {expected.source for expected in receives})
        self._check_peers(peers)
        tensors, own = [tensor for _, tensor in sends], self._world.rank
        results = POOL.take_arrays([e.shape for e in receives], [DTYPES[e.dtype] for e in receives])
        outgoing = [
            Message(self.ranks[peer], array, self._message_tag(own, self.ranks[peer]))
            for (peer, _), array in zip(sends, self._arrays(tensors, doing))
        ]
        incoming = [
            Message(self.ranks[e.source], result.reshape(-1), self._message_tag(self.ranks[e.source], own))
            for e, result in zip(receives, results)
        ]
        return self._send(doing, tensors, results, outgoing, incoming, [self.ranks[peer] for peer in peers])

    def barrier(self, doing: str) -> None:
        self._check_inputs((), doing)
        tag = self._ledger.note(doing)
        self._monitor.watch(lambda: self._channel.barrier(tag)(), doing, self.ranks)

    def note(self, doing: str) -> None:
        self._ledger.note(doing)

    def _arrays(self, tensors: Sequence[T], doing: str) -> list[Array]:
        self._check_inputs(tensors, doing)
        return list(map(self._memory.host_array, tensors))

    def _tag(self, doing: str, arrays: Sequence[Array]) -> int:
        return self._ledger.note(doing, hash(tuple([(a.size, a.itemsize, a.dtype.kind == "f") for a in arrays])))

    def _message_tag(self, source: int, target: int) -> int:
        self._messages[source, target] += 1
        return hash((source, target, self._messages[source, target]))

    def _send(
        self,
        doing: str,
        inputs: Sequence[T],
        results: list[Array],
        sends: list[Message],
        receives: list[Message],
        peers: Sequence[int],
    ) -> Callable[[], list[T]]:
        self._count(sum([message.array.nbytes for message in sends]))
        return self._start(doing, inputs, results, lambda: self._transport.exchange(sends, receives), peers)

    def _start(
        self,
        doing: str,
        inputs: Sequence[T],
        results: list[Array],
        start: Callable[[], Wait],
        peers: Sequence[int] = (),
    ) -> Callable[[], list[T]]:
        peers = peers or self.ranks
        # The arrays are raw views, so their tensors are held until the end.
        in_flight = [(self._monitor.watch(start, doing, peers), list(inputs), results)]

        def wait() -> list[T]:
            arrival, _, results = in_flight.pop()
            self._monitor.watch(arrival, doing, peers)
            return list(map(self._memory.host_tensor, results))

        return wait


def _allocate(shapes: Sequence[Shape], like: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Results in their shapes, and flat views of them."""
    results = POOL.take_arrays(shapes, [array.dtype for array in like])
    return results, [result.ravel() for result in results]


def _runs(array: Array, rows: Sequence[int], row: int) -> list[Array]:
    ends = list(itertools.accumulate(rows, initial=0))
    return [array[start * row : end * row] for start, end in itertools.pairwise(ends)]
