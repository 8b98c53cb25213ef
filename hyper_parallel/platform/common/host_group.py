"""Groups of CPU tensors: a host transport works straight on their memory, with no framework op."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hyper_parallel.platform.api import Incoming, Memory, Ops, Shape, T
from hyper_parallel.platform.common.group import GroupBase
from hyper_parallel.transport.api import Message, Wait
from hyper_parallel.transport.arrays import DTYPES, Array, DType, ReduceOp
from hyper_parallel.transport.monitor import digest
from hyper_parallel.transport.plan import GatherPlan, Place, Plan
from hyper_parallel.transport.pool import POOL, pack_offsets
from hyper_parallel.transport.world import World

GATHERING, SCATTERING, REDUCING, BROADCASTING = 1, 2, 3, 4
MOST_PLANS = 1024  # sizes that change with every call must not fill the memory
_SIZE_AND_DTYPE = operator.attrgetter("size", "dtype")


class HostGroup(GroupBase[T]):
    def __init__(
        self,
        world: World,
        ranks: tuple[int, ...],
        name: str,
        memory: Memory[T],
        ops: Ops[T],
        messages: Counter[tuple[int, int]],
    ) -> None:
        super().__init__(world, ranks, name, "cpu", memory, ops)
        self._monitor, self._transport = world.monitor, world.transport()
        self._ledger = self._monitor.ledger(ranks)
        self._channel = self._transport.channel(ranks)
        self._messages = messages  # how many have gone from one global rank to another
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._others = [(index, rank) for index, rank in enumerate(ranks) if index != self.index]

    def all_gather(
        self, pieces: Sequence[T], shapes: Sequence[Shape], doing: str, dtypes: Sequence[str] = ()
    ) -> Callable[[], list[T]]:
        pieces = self._cast(pieces, dtypes) if dtypes else pieces
        inputs = self._arrays(pieces, doing)
        plan = self._plan(self._plan_gather, inputs, shapes, doing)
        self._count(self._bytes_sent(plan, GATHERING))
        return self._run(self._channel.all_gather, plan, pieces, inputs, doing, GATHERING)

    def reduce_scatter(
        self,
        wholes: Sequence[T],
        shapes: Sequence[Shape],
        doing: str,
        op: ReduceOp = "sum",
        scale: float = 1.0,
        dtypes: Sequence[str] = (),
        result_dtypes: Sequence[str] = (),
    ) -> Callable[[], list[T]]:
        wait = self._reduce_scatter(self._cast(wholes, dtypes) if dtypes else wholes, shapes, doing, op, scale)
        return (lambda: self._cast(wait(), result_dtypes)) if result_dtypes else wait

    def all_reduce(
        self, tensors: Sequence[T], doing: str, op: ReduceOp = "sum", scale: float = 1.0
    ) -> Callable[[], list[T]]:
        return self._all_reduce(self._terms(tensors, op, scale), doing, op, scale)

    def broadcast(self, tensors: Sequence[T], source: int, doing: str) -> Callable[[], list[T]]:
        self._check_peers([source], may_be_self=True)
        inputs = self._arrays(tensors, doing)
        plan = self._plan(self._plan_whole, inputs, [tensor.shape for tensor in tensors], doing)
        if source == self.index:
            self._count(plan.payload * (self.size - 1))
        return self._run(self._start_broadcast, plan, tensors, inputs, doing, BROADCASTING + source, source)

    def all_to_all(
        self, tensor: T, send_rows: Sequence[int], receive_rows: Sequence[int], doing: str
    ) -> Callable[[], list[T]]:
        row = self._check_rows(tensor.shape, send_rows, receive_rows)
        inputs = self._arrays([tensor], doing)
        results = POOL.take_arrays([(sum(receive_rows), *tensor.shape[1:])], [inputs[0].dtype])
        outgoing, incoming = _runs(inputs[0], send_rows, row), _runs(results[0].reshape(-1), receive_rows, row)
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
        self._monitor.watch(partial(self._channel.barrier, tag), doing, self.ranks)

    def share(
        self, shapes: Sequence[Shape], piece_shapes: Sequence[Shape], dtypes: Sequence[str], doing: str
    ) -> tuple[list[T], list[T]] | None:
        self._check_inputs((), doing)
        sizes, kinds = [math.prod(shape) for shape in piece_shapes], [DTYPES[dtype] for dtype in dtypes]
        self._check_pieces(sizes, [math.prod(shape) for shape in shapes], doing)
        starts, end = pack_offsets([(self.size * size,) for size in sizes], kinds)
        tag = self._ledger.note(doing, digest(repr((sizes, list(dtypes)))))
        memory = self._monitor.watch(partial(self._channel.share, end, tag), doing, self.ranks)
        if memory is None:
            return None
        own = [(start + self.index * size * kind.itemsize) for start, size, kind in zip(starts, sizes, kinds)]
        wholes = self._tensors(zip(shapes, kinds, starts), memory)
        return wholes, self._tensors(zip(piece_shapes, kinds, own), memory)

    def note(self, doing: str) -> None:
        self._ledger.note(doing)

    def _reduce_scatter(
        self, wholes: Sequence[T], shapes: Sequence[Shape], doing: str, op: ReduceOp, scale: float
    ) -> Callable[[], list[T]]:
        inputs = self._arrays(wholes, doing)
        plan = self._plan(self._plan_scatter, inputs, shapes, doing)
        self._count(self._bytes_sent(plan, SCATTERING))
        return self._run(self._channel.reduce_scatter, plan, wholes, inputs, doing, SCATTERING, op, scale)

    def _all_reduce(self, tensors: Sequence[T], doing: str, op: ReduceOp, scale: float) -> Callable[[], list[T]]:
        inputs = self._arrays(tensors, doing)
        plan = self._plan(self._plan_whole, inputs, [tensor.shape for tensor in tensors], doing)
        self._count(self._bytes_sent(plan, REDUCING))
        return self._run(self._channel.all_reduce, plan, tensors, inputs, doing, REDUCING, op, scale)

    def _bytes_sent(self, plan: Plan, kind: int) -> int:
        nbytes = plan.payload * (self.size - 1)
        return 2 * nbytes // self.size if kind == REDUCING else nbytes

    def _arrays(self, tensors: Sequence[T], doing: str) -> list[Array]:
        self._check_inputs(tensors, doing)
        return list(map(self._memory.host_array, tensors))

    def _tensors(self, places: Iterable[Place], memory: Array) -> list[T]:
        host_tensor = self._memory.host_tensor
        return [host_tensor(np.ndarray(shape, dtype, memory, offset)) for shape, dtype, offset in places]

    def _plan(self, make: Callable[..., Plan], inputs: list[Array], shapes: Sequence[Shape], doing: str) -> Plan:
        key = (make, *map(tuple, shapes), *map(_SIZE_AND_DTYPE, inputs))
        try:
            return self._plans[key]
        except KeyError:
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            dtypes, counts = [array.dtype for array in inputs], [array.size for array in inputs]
            return self._plans.setdefault(key, make(list(map(tuple, shapes)), dtypes, counts, doing))

    def _plan_gather(self, shapes: list[Shape], dtypes: list[DType], counts: list[int], doing: str) -> Plan:
        self._check_pieces(counts, [math.prod(shape) for shape in shapes], doing)
        return GatherPlan(shapes, dtypes, counts, self.size)

    def _plan_scatter(self, shapes: list[Shape], dtypes: list[DType], counts: list[int], doing: str) -> Plan:
        self._check_pieces([math.prod(shape) for shape in shapes], counts, doing)
        return Plan(shapes, dtypes, counts, self.size)

    def _plan_whole(self, shapes: list[Shape], dtypes: list[DType], counts: list[int], doing: str) -> Plan:
        return Plan(shapes, dtypes, counts, 1)

    def _run(
        self,
        start: Callable[..., Wait],
        plan: Plan,
        tensors: Sequence[T],
        inputs: list[Array],
        doing: str,
        kind: int,  # keeps collectives apart that are given the same `doing` and sizes
        *options: object,
    ) -> Callable[[], list[T]]:
        results, watch = POOL.take(plan.result_bytes), self._monitor.watch
        tag = self._ledger.note(doing, plan.digest + kind)
        # The arrays are raw views, so their tensors are held until the end.
        in_flight: list[tuple[Any, ...]] = [
            (watch(partial(start, plan, inputs, results, *options, tag), doing, self.ranks), results, *tensors)
        ]

        def wait() -> list[T]:
            held = in_flight.pop()
            watch(held[0], doing, self.ranks)
            return self._tensors(plan.results, held[1])

        return wait

    def _start_broadcast(self, plan: Plan, inputs: list[Array], results: Array, source: int, tag: int) -> Wait:
        if source != self.index:
            return self._transport.exchange([], [Message(self.ranks[source], results, tag)])
        for bundle in plan.bundles:
            bundle.pack(inputs, 0, results)
        return self._transport.exchange([Message(rank, results, tag) for _, rank in self._others], [])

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
        start = partial(self._transport.exchange, sends, receives)
        in_flight = [(self._monitor.watch(start, doing, peers), list(inputs), results)]

        def wait() -> list[T]:
            arrival, _, results = in_flight.pop()
            self._monitor.watch(arrival, doing, peers)
            return list(map(self._memory.host_tensor, results))

        return wait


def _runs(array: Array, rows: Sequence[int], row: int) -> list[Array]:
    ends = list(itertools.accumulate(rows, initial=0))
    return [array[start * row : end * row] for start, end in itertools.pairwise(ends)]
