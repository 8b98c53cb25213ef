"""Groups of accelerator tensors: one bucket and one collective per call, and no wait on the host.

The libraries pair up whatever calls come next, so each call is noted in a ledger, which is checked off this thread.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, cast

from hyper_parallel.platform.api import Incoming, Memory, Shape, T
from hyper_parallel.platform.common.device_bucket import (
    Packer,
    Slot,
    carrier_of,
    moved_width,
    reduced_width,
    reduction_buckets,
)
from hyper_parallel.platform.common.device_driver import Driver, Transfer
from hyper_parallel.platform.common.group import GroupBase
from hyper_parallel.transport.api import Wait
from hyper_parallel.transport.arrays import DTYPES, FLOAT_DTYPES, ReduceOp
from hyper_parallel.transport.monitor import digest
from hyper_parallel.transport.world import World

Watch = Callable[[Callable[[], Any], str, Sequence[int]], Any]

_MOST_RANKS_CHECKED_IN_PAIRS = 16  # the notes of an all-to-all grow with the square of its ranks


class DeviceGroup(GroupBase[T]):
    queues_messages = True

    def __init__(
        self,
        world: World,
        ranks: tuple[int, ...],
        name: str,
        memory: Memory[T],
        packer: Packer[T],
        driver: Driver[T],
        communicator: object,
        watch: Watch,
    ) -> None:
        super().__init__(world, ranks, name, driver.device_type, memory)
        self._packer, self._driver, self._communicator, self._watch = packer, driver, communicator, watch
        self._monitor, self._ledger = world.monitor, world.monitor.ledger(tuple(sorted(ranks)))
        # The communicator's ranks are sorted: these lead from our order to its, and back.
        self._to_sorted = sorted(range(self.size), key=ranks.__getitem__)
        self._from_sorted = sorted(range(self.size), key=self._to_sorted.__getitem__)
        self._ranks_digest = hash(ranks)
        self._abandoned: list[Wait] = []

    def all_gather(self, pieces: Sequence[T], shapes: Sequence[Shape], doing: str) -> Callable[[], list[T]]:
        self._check_inputs(pieces, doing)
        self._check_pieces([math.prod(piece.shape) for piece in pieces], list(map(math.prod, shapes)), doing)
        packer, slots = self._packer, self._packer.slots(pieces, [piece.shape for piece in pieces], shapes)
        self._note(doing, "all_gather", slots, sent=_nbytes(slots) * (self.size - 1))
        if not _nbytes(slots):
            return list(map(packer.nothing, slots)).copy
        carrier = carrier_of(slots)
        bucket = packer.pack(pieces, carrier)
        lengths = [bucket.shape[0]] * self.size
        rows = self._driver.empty(sum(lengths), carrier)
        return self._start(
            doing,
            lambda: [self._driver.all_gather(self._communicator, rows, bucket)],
            lambda: packer.unpack(packer.reorder(rows, lengths, self._from_sorted), slots, carrier, self.size),
        )

    def reduce_scatter(
        self, wholes: Sequence[T], shapes: Sequence[Shape], doing: str, op: ReduceOp = "sum", scale: float = 1.0
    ) -> Callable[[], list[T]]:
        self._check_inputs(wholes, doing)
        self._check_pieces(list(map(math.prod, shapes)), [math.prod(whole.shape) for whole in wholes], doing)
        slots = self._packer.slots(wholes, shapes, shapes)
        self._note(doing, f"reduce_scatter {op}", slots, sent=_nbytes(slots) * (self.size - 1))
        return self._reduce(wholes, slots, doing, op, scale, scatter=True)

    def all_reduce(
        self, tensors: Sequence[T], doing: str, op: ReduceOp = "sum", scale: float = 1.0
    ) -> Callable[[], list[T]]:
        self._check_inputs(tensors, doing)
        slots = self._slots(tensors)
        self._note(doing, f"all_reduce {op}", slots, sent=2 * _nbytes(slots) * (self.size - 1) // self.size)
        return self._reduce(tensors, slots, doing, op, scale, scatter=False)

    def broadcast(self, tensors: Sequence[T], source: int, doing: str) -> Callable[[], list[T]]:
        self._check_peers([source], may_be_self=True)
        self._check_inputs(tensors, doing)
        packer, slots, is_source = self._packer, self._slots(tensors), source == self.index
        self._note(doing, f"broadcast {source}", slots, sent=_nbytes(slots) * (self.size - 1) * is_source)
        if not _nbytes(slots):
            return list(map(packer.nothing, slots)).copy
        carrier = carrier_of(slots)
        if not is_source:
            bucket = self._driver.empty(sum([moved_width(slot, carrier) for slot in slots]), carrier)
        elif sum([slot.length > 0 for slot in slots]) == 1:  # the result must not be the caller's memory
            bucket = self._memory.copy(packer.pack(tensors, carrier))
        else:
            bucket = packer.pack(tensors, carrier)
        return self._start(
            doing,
            lambda: [self._driver.broadcast(self._communicator, bucket, self.ranks[source])],
            lambda: packer.unpack(bucket, slots, carrier),
        )

    def all_to_all(
        self, tensor: T, send_rows: Sequence[int], receive_rows: Sequence[int], doing: str
    ) -> Callable[[], list[T]]:
        row = self._check_rows(tensor.shape, send_rows, receive_rows)
        self._check_inputs([tensor], doing)
        packer, dtype = self._packer, self._memory.dtype_name(tensor)
        one_row = Slot(dtype, row, ())
        result = Slot(dtype, row * sum(receive_rows), (sum(receive_rows), *tensor.shape[1:]))
        self._note(doing, "all_to_all", [one_row], sent=_nbytes([one_row]) * (sum(send_rows) - send_rows[self.index]))
        if self.size <= _MOST_RANKS_CHECKED_IN_PAIRS:
            self._note_rows(send_rows, receive_rows, doing)
        carrier = carrier_of([one_row])
        sent, received = ([n * moved_width(one_row, carrier) for n in rows] for rows in (send_rows, receive_rows))
        bucket = packer.pack([tensor], carrier) if sum(sent) else self._driver.empty(0, carrier)
        bucket, output = packer.reorder(bucket, sent, self._to_sorted), self._driver.empty(sum(received), carrier)
        sent, received = ([lengths[index] for index in self._to_sorted] for lengths in (sent, received))
        return self._start(
            doing,
            lambda: [self._driver.all_to_all(self._communicator, output, bucket, received, sent)],
            lambda: packer.unpack(packer.reorder(output, received, self._from_sorted), [result], carrier),
        )

    def exchange(
        self, sends: Sequence[tuple[int, T]], receives: Sequence[Incoming], doing: str
    ) -> Callable[[], list[T]]:
        peers = sorted({peer for peer, _ in sends} | {expected.source for expected in receives})
        self._check_peers(peers)
        self._check_inputs([tensor for _, tensor in sends], doing)
        packer, own = self._packer, self._world.rank
        transfers, arrivals = [], []
        for peer, tensor in sends:
            slots = self._slots([tensor])
            self._note_message(own, self.ranks[peer], _digest(slots))
            self._count(_nbytes(slots))
            if slots[0].length:
                transfers.append(Transfer(True, self.ranks[peer], packer.pack([tensor], carrier_of(slots))))
        for source, shape, dtype in receives:
            slots = [Slot(dtype, math.prod(shape), tuple(shape))]
            self._note_message(self.ranks[source], own, _digest(slots))
            carrier = carrier_of(slots)
            buffer = self._driver.empty(moved_width(slots[0], carrier), carrier)
            arrivals.append((buffer, slots, carrier))
            if slots[0].length:
                transfers.append(Transfer(False, self.ranks[source], buffer))
        return self._start(
            doing,
            lambda: [self._driver.exchange(self._communicator, transfers)] if transfers else [],
            lambda: [packer.unpack(*arrival)[0] for arrival in arrivals],
            [self.ranks[peer] for peer in peers],
        )

    def barrier(self, doing: str) -> None:
        self._check_inputs((), doing)
        self._note(doing, "barrier", (), sent=0)
        token = self._memory.zeros((1,), "float32", self.device_type)
        self._start(doing, lambda: [self._driver.all_reduce(self._communicator, token, "sum")], list)()
        self._watch(lambda: self._memory.to_numpy(token), doing, self.ranks)

    def note(self, doing: str) -> None:
        self._ledger.note(doing)

    def _reduce(
        self, tensors: Sequence[T], slots: list[Slot], doing: str, op: ReduceOp, scale: float, *, scatter: bool
    ) -> Callable[[], list[T]]:
        packer, driver, count = self._packer, self._driver, len(slots)
        # A library's max and min may drop NaN, which must spread: each float travels with a mark of where it is NaN.
        marked = [i for i, slot in enumerate(slots) if op != "sum" and slot.dtype in FLOAT_DTYPES and slot.length]
        tensors = [*tensors, *[packer.nan_marks(tensors[i], -1.0 if op == "min" else 1.0) for i in marked]]
        slots = slots + [slots[i]._replace(dtype="float32") for i in marked]
        buckets, outputs = [], []
        for dtype, positions in reduction_buckets(slots).items():
            chosen, rows = [slots[i] for i in positions], self.size if scatter else 1
            bucket = output = packer.pack_reduced([tensors[i] for i in positions], chosen, dtype, rows, own=not scatter)
            if scatter:
                output = driver.empty(sum(map(reduced_width, chosen)), dtype)
                bucket = packer.reorder(bucket, [output.shape[0]] * rows, self._to_sorted)
            buckets.append((output, bucket))
            outputs.append((output, positions, chosen))

        def launch() -> list[Wait]:
            if scatter:
                return [driver.reduce_scatter(self._communicator, output, bucket, op) for output, bucket in buckets]
            return [driver.all_reduce(self._communicator, bucket, op) for _, bucket in buckets]

        def finish() -> list[T]:
            results: dict[int, T] = {}
            for output, positions, chosen in outputs:
                results.update(zip(positions, packer.unpack_reduced(output, chosen, scale)))
            for number, i in enumerate(marked):
                results[i] = packer.nan_where(results[i], results[count + number])
            return [results[i] if i in results else packer.nothing(slots[i]) for i in range(count)]

        return self._start(doing, launch, finish)

    def _slots(self, tensors: Sequence[T]) -> list[Slot]:
        shapes = [tensor.shape for tensor in tensors]
        return self._packer.slots(tensors, shapes, shapes)

    def _note(self, doing: str, call: str, slots: Sequence[Slot], *, sent: int) -> None:
        self._ledger.note(doing, hash((digest(call), self._ranks_digest, _digest(slots))))
        self._count(sent)

    def _note_message(self, source: int, target: int, sizes: int) -> None:
        # Naming the target twice gives each direction a ledger apart from that of the pair's collectives.
        self._monitor.ledger((source, target, target)).note(
            f"passing a message from rank {source} to rank {target}", sizes
        )

    def _note_rows(self, send_rows: Sequence[int], receive_rows: Sequence[int], doing: str) -> None:
        """Only two ranks know how many rows pass between them, so no step of the whole group can check that."""
        own = self._world.rank
        for rank, sent, received in zip(self.ranks, send_rows, receive_rows):
            if rank != own:
                low, high = sorted((own, rank))
                sizes = (sent, received) if own == low else (received, sent)
                self._monitor.ledger((low, low, high)).note(doing, hash(sizes))

    def _start(
        self, doing: str, launch: Callable[[], list[Wait]], finish: Callable[[], list[T]], peers: Sequence[int] = ()
    ) -> Callable[[], list[T]]:
        def watch(call: Callable[[], object]) -> object:
            return self._watch(call, doing, peers or self.ranks)

        while self._abandoned:
            watch(self._abandoned.pop())
        return _Flight(cast(list[Wait], watch(launch)), finish, watch, self._abandoned)


class _Flight(Generic[T]):
    """Collectives under way. If an exception drops it, the group keeps their buffers until it has waited for them."""

    def __init__(
        self, waits: list[Wait], finish: Callable[[], list[T]], watch: Callable[[Wait], object], abandoned: list[Wait]
    ) -> None:
        self._waits, self._finish, self._watch, self._abandoned = waits, [finish], watch, abandoned

    def __call__(self) -> list[T]:
        while self._waits:
            self._watch(self._waits[-1])
            self._waits.pop()
        return self._finish.pop()()

    def __del__(self) -> None:
        self._abandoned += self._waits


def _nbytes(slots: Sequence[Slot]) -> int:
    return sum([slot.length * DTYPES[slot.dtype].itemsize for slot in slots])


def _digest(slots: Sequence[Slot]) -> int:
    return hash(tuple([(slot.length, digest(slot.dtype)) for slot in slots]))
