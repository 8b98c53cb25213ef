"""Groups of accelerator tensors: as few collectives as pay, and no wait on the host.

The libraries pair up whatever calls come next, so each call is noted in a ledger, which is checked off this thread.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from hyper_parallel.platform.api import Device, Incoming, Memory, Ops, Shape, T
from hyper_parallel.platform.common.device_bucket import Bucket, Packer, Slot, carrier_of, moved_width, plan_buckets
from hyper_parallel.platform.common.device_driver import Driver, Transfer
from hyper_parallel.platform.common.device_flight import Cargo, Flight
from hyper_parallel.platform.common.group import GroupBase
from hyper_parallel.transport.api import Wait
from hyper_parallel.transport.arrays import FLOAT_DTYPES, ReduceOp
from hyper_parallel.transport.monitor import digest
from hyper_parallel.transport.world import World

Watch = Callable[[Callable[[], Any], str, Sequence[int]], Any]

# Bytes of a rank's piece from which a tensor travels alone: where calls share one launch, and where each has its own.
LARGE_COALESCED, LARGE = 1 << 17, 1 << 21
_MOST_RANKS_CHECKED_IN_PAIRS = 16  # the notes of an all-to-all grow with the square of its ranks
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}
_SUMMABLE = frozenset((*FLOAT_DTYPES, "int64", "int32"))  # narrower integers are reduced in float32
_ONE_ROW = (0,)


class DeviceGroup(GroupBase[T]):
    queues_messages = True

    def __init__(
        self,
        world: World,
        ranks: tuple[int, ...],
        name: str,
        roles: tuple[Memory[T], Ops[T], Device[T]],
        driver: Driver[T],
        communicator: object,
        watch: Watch,
    ) -> None:
        super().__init__(world, ranks, name, driver.device_type, roles[0], roles[1])
        self._device, self._packer = roles[2], Packer(driver, *roles)
        self._driver, self._communicator, self._watch = driver, communicator, watch
        self._monitor, self._ledger = world.monitor, world.monitor.ledger(tuple(sorted(ranks)))
        # The communicator's ranks are sorted: these lead from our order to its, and back.
        self._to_sorted = sorted(range(self.size), key=ranks.__getitem__)
        self._from_sorted = sorted(range(self.size), key=self._to_sorted.__getitem__)
        self._ranks_digest = hash(ranks)
        self._abandoned: list[Wait] = []

    def all_gather(
        self, pieces: Sequence[T], shapes: Sequence[Shape], doing: str, dtypes: Sequence[str] = ()
    ) -> Callable[[], list[T]]:
        self._check_inputs(pieces, doing, or_host=bool(dtypes))
        self._check_pieces([math.prod(piece.shape) for piece in pieces], list(map(math.prod, shapes)), doing)
        packer, slots = self._packer, self._slots(pieces, [piece.shape for piece in pieces], shapes, dtypes)
        buckets = self._buckets(slots, reduced=False, aligned=True)
        self._note(doing, "all_gather", slots, sent=_nbytes(buckets) * (self.size - 1))
        outputs = [self._driver.empty(self.size * bucket.width, bucket.dtype) for bucket in buckets]
        rooms = partial(self._driver.own_piece, index=self._from_sorted[self.index], size=self.size)
        is_beside = len(pieces) > 1 or bool(dtypes)
        cargo, inputs = self._pack(
            pieces, slots, buckets, _ONE_ROW, is_beside=is_beside, rooms=list(map(rooms, outputs)) if is_beside else ()
        )
        parts = self._unpack(cargo, outputs, buckets, self._from_sorted)
        launch = partial(self._driver.all_gather, self._communicator, outputs, inputs)
        return self._start(doing, launch, partial(_shaped, packer, parts, slots), cargo)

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
        self._check_inputs(wholes, doing)
        self._check_pieces(list(map(math.prod, shapes)), [math.prod(whole.shape) for whole in wholes], doing)
        slots = self._slots(wholes, shapes, shapes, dtypes)
        return self._reduce(wholes, slots, doing, op, scale, result_dtypes, scatter=True)

    def all_reduce(
        self, tensors: Sequence[T], doing: str, op: ReduceOp = "sum", scale: float = 1.0
    ) -> Callable[[], list[T]]:
        self._check_inputs(tensors := self._terms(tensors, op, scale), doing)
        return self._reduce(tensors, self._whole_slots(tensors), doing, op, scale, (), scatter=False)

    def broadcast(self, tensors: Sequence[T], source: int, doing: str) -> Callable[[], list[T]]:
        self._check_peers([source], may_be_self=True)
        self._check_inputs(tensors, doing)
        slots, is_source = self._whole_slots(tensors), source == self.index
        buckets = self._buckets(slots, reduced=False, aligned=False)
        self._note(doing, f"broadcast {source}", slots, sent=_nbytes(buckets) * (self.size - 1) * is_source)
        cargo, buffers = self._pack(tensors, slots, buckets, _ONE_ROW, own=True)
        if not is_source:
            cargo.packing.clear()
        parts = self._unpack(cargo, buffers, buckets, _ONE_ROW)
        return self._start(
            doing,
            lambda: [self._driver.broadcast(self._communicator, buffer, self.ranks[source]) for buffer in buffers],
            partial(_shaped, self._packer, parts, slots),
            cargo,
        )

    def all_to_all(
        self, tensor: T, send_rows: Sequence[int], receive_rows: Sequence[int], doing: str
    ) -> Callable[[], list[T]]:
        row = self._check_rows(tensor.shape, send_rows, receive_rows)
        self._check_inputs([tensor], doing)
        packer, dtype = self._packer, self._memory.dtype_name(tensor)
        one_row = Slot(dtype, row, ())
        shape = (sum(receive_rows), *tensor.shape[1:])
        self._note(doing, "all_to_all", [one_row], sent=one_row.nbytes * (sum(send_rows) - send_rows[self.index]))
        if self.size <= _MOST_RANKS_CHECKED_IN_PAIRS:
            self._note_rows(send_rows, receive_rows, doing)
        carrier = carrier_of([one_row])
        sent, received = ([n * moved_width(one_row, carrier) for n in rows] for rows in (send_rows, receive_rows))
        whole = packer.flat(tensor, carrier) if sum(sent) else self._driver.empty(0, carrier)
        whole, output = packer.reorder(whole, sent, self._to_sorted), self._driver.empty(sum(received), carrier)
        sent, received = ([lengths[index] for index in self._to_sorted] for lengths in (sent, received))
        return self._start(
            doing,
            lambda: [self._driver.all_to_all(self._communicator, output, whole, received, sent)],
            lambda: [packer.shaped(packer.reorder(output, received, self._from_sorted), shape, dtype)],
            Cargo([whole, output]),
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
            slots = self._whole_slots([tensor])
            self._note_message(own, self.ranks[peer], _digest(slots))
            self._count(slots[0].nbytes)
            if slots[0].length:
                transfers.append(Transfer(True, self.ranks[peer], packer.flat(tensor, carrier_of(slots))))
        for source, shape, dtype in receives:
            slots = (Slot(dtype, math.prod(shape), tuple(shape)),)
            self._note_message(self.ranks[source], own, _digest(slots))
            buffer = self._driver.empty(moved_width(slots[0], carrier := carrier_of(slots)), carrier)
            arrivals.append((buffer, tuple(shape), dtype))
            if slots[0].length:
                transfers.append(Transfer(False, self.ranks[source], buffer))
        return self._start(
            doing,
            lambda: [self._driver.exchange(self._communicator, transfers)] if transfers else [],
            lambda: [packer.shaped(*arrival) for arrival in arrivals],
            Cargo([transfer.tensor for transfer in transfers]),
            [self.ranks[peer] for peer in peers],
        )

    def barrier(self, doing: str) -> None:
        self._check_inputs((), doing)
        self._note(doing, "barrier", (), sent=0)
        token = self._memory.zeros((1,), "float32", self.device_type)
        self._start(doing, lambda: self._driver.all_reduce(self._communicator, [token], "sum"), list, Cargo())()
        self._watch(lambda: self._memory.to_numpy(token), doing, self.ranks)

    def note(self, doing: str) -> None:
        self._ledger.note(doing)

    def _reduce(
        self,
        tensors: Sequence[T],
        slots: tuple[Slot, ...],
        doing: str,
        op: ReduceOp,
        scale: float,
        result_dtypes: Sequence[str],
        *,
        scatter: bool,
    ) -> Callable[[], list[T]]:
        """Puts each tensor into a dtype that the libraries can reduce, and its result back."""
        packer, ops, tensors, travelling = self._packer, self._ops, list(tensors), list(slots)
        wanted = result_dtypes or [slot.dtype for slot in slots]
        for i, slot in enumerate(slots):
            if real := _COMPLEX_PARTS.get(slot.dtype):
                tensors[i] = packer.flat(tensors[i], real) if math.prod(tensors[i].shape) else tensors[i]
                travelling[i] = slot._replace(dtype=real, length=2 * slot.length)
            elif slot.dtype not in _SUMMABLE:
                travelling[i] = slot._replace(dtype="float32")
        kept = [wanted[i] if slot.dtype in FLOAT_DTYPES else travelling[i].dtype for i, slot in enumerate(slots)]
        # A library's max and min may drop NaN, which must spread: each float travels with a mark of where it is NaN.
        marked = [i for i, slot in enumerate(slots) if op != "sum" and slot.dtype in FLOAT_DTYPES and slot.length]
        tensors += [packer.nan_marks(tensors[i], -1.0 if op == "min" else 1.0) for i in marked]
        travelling += [slots[i] for i in marked]
        kept += [slots[i].dtype for i in marked]
        launch, parts, cargo = self._reduce_real(tensors, tuple(travelling), kept, doing, op, scale, scatter=scatter)

        def finish() -> list[T]:
            for number, i in enumerate(marked):
                parts[i] = packer.nan_where(parts[i], parts[len(slots) + number])
            for i, slot in enumerate(slots):
                if slot.length and kept[i] not in FLOAT_DTYPES and scale != 1.0:
                    parts[i] = cast(T, ops.cast(parts[i], "float64" if kept[i] == "int64" else "float32") * scale)
                if slot.length and slot.dtype not in _COMPLEX_PARTS:
                    parts[i] = ops.cast(parts[i], wanted[i])
            return _shaped(packer, parts, [slot._replace(dtype=dtype) for slot, dtype in zip(slots, wanted)])

        return self._start(doing, launch, finish, cargo)

    def _reduce_real(
        self,
        tensors: list[T],
        slots: tuple[Slot, ...],
        kept: list[str],
        doing: str,
        op: ReduceOp,
        scale: float,
        *,
        scatter: bool,
    ) -> tuple[Callable[[], list[Wait]], dict[int, T], Cargo[T]]:
        driver, buckets = self._driver, self._buckets(slots, reduced=True, aligned=scatter)
        sent = _nbytes(buckets) * (self.size - 1)
        call, sent = (f"reduce_scatter {op}", sent) if scatter else (f"all_reduce {op}", 2 * sent // self.size)
        self._note(doing, call, slots, sent=sent)
        # A float16 sum would overflow before it is scaled, so the terms take the scale's power of two, which is exact.
        early = 2.0 ** math.floor(math.log2(scale)) if op == "sum" and 0 < scale < 1 else 1.0
        factors = [early if bucket.dtype == "float16" else 1.0 for bucket in buckets]
        own, order = not scatter or set(factors) - {1.0}, self._to_sorted if scatter else _ONE_ROW
        cargo, inputs = self._pack(tensors, slots, buckets, order, own=bool(own), is_beside=len(tensors) > 1)
        outputs = [driver.empty(bucket.width, bucket.dtype) for bucket in buckets] if scatter else inputs
        parts = self._unpack(cargo, outputs, buckets, _ONE_ROW, kept)
        scaled: dict[float, list[T]] = {}
        for bucket, buffer, factor in zip(buckets, inputs, factors):
            if factor != 1.0:
                cargo.packing.append(partial(driver.scale, [buffer], factor))
            if scale != factor and bucket.dtype in FLOAT_DTYPES:
                scaled.setdefault(scale / factor, []).extend([parts[position] for position in bucket.positions])
        cargo.unpacking += [partial(driver.scale, results, factor) for factor, results in scaled.items()]
        if scatter:
            return partial(driver.reduce_scatter, self._communicator, outputs, inputs, op), parts, cargo
        return partial(driver.all_reduce, self._communicator, inputs, op), parts, cargo

    def _slots(
        self, tensors: Sequence[T], sized_by: Sequence[Shape], shapes: Sequence[Shape], dtypes: Sequence[str] = ()
    ) -> tuple[Slot, ...]:
        dtypes = dtypes or list(map(self._memory.dtype_name, tensors))
        return tuple(map(Slot, dtypes, map(math.prod, sized_by), map(tuple, shapes)))

    def _whole_slots(self, tensors: Sequence[T]) -> tuple[Slot, ...]:
        shapes = [tensor.shape for tensor in tensors]
        return self._slots(tensors, shapes, shapes)

    def _buckets(self, slots: tuple[Slot, ...], *, reduced: bool, aligned: bool) -> Sequence[Bucket]:
        large = LARGE_COALESCED if self._driver.coalesces(self._communicator) else LARGE
        return plan_buckets(slots, large, reduced=reduced, aligned=aligned)

    def _pack(
        self,
        tensors: Sequence[T],
        slots: Sequence[Slot],
        buckets: Sequence[Bucket],
        order: Sequence[int],
        *,
        own: bool = False,
        is_beside: bool = False,
        rooms: Sequence[T | None] = (),
    ) -> tuple[Cargo[T], list[T]]:
        """A lone tensor's caller, such as a tensor-parallel layer, waits at once: it has no use for side streams."""
        cargo = Cargo(list(tensors), is_beside=is_beside)
        for bucket, room in zip(buckets, rooms or [None] * len(buckets)):
            buffer, jobs = self._packer.pack(tensors, slots, bucket, order, own=own, room=room)
            cargo.buffers.append(buffer)
            cargo.packing += jobs
        return cargo, cargo.buffers[len(tensors) :]

    def _unpack(
        self,
        cargo: Cargo[T],
        outputs: Sequence[T],
        buckets: Sequence[Bucket],
        order: Sequence[int],
        dtypes: Sequence[str] = (),
    ) -> dict[int, T]:
        """The flat results by position. The empty ones are missing."""
        results: dict[int, T] = {}
        for output, bucket in zip(outputs, buckets):
            parts, jobs = self._packer.unpack(output, bucket, order, dtypes)
            results.update(zip(bucket.positions, parts))
            cargo.buffers += [output, *parts]
            cargo.unpacking += jobs
        return results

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
        self,
        doing: str,
        launch: Callable[[], list[Wait]],
        finish: Callable[[], list[T]],
        cargo: Cargo[T],
        peers: Sequence[int] = (),
    ) -> Callable[[], list[T]]:
        def watch(call: Callable[[], object]) -> object:
            return self._watch(call, doing, peers or self.ranks)

        while self._abandoned:
            watch(self._abandoned.pop())
        flight = Flight(self._driver, self._device, watch, self._abandoned)
        flight.start(launch, finish, cargo)
        return flight


def _shaped(packer: Packer[T], parts: dict[int, T], slots: Sequence[Slot]) -> list[T]:
    return [
        packer.shaped(parts[i], slot.shape, slot.dtype) if slot.length else packer.nothing(slot.shape, slot.dtype)
        for i, slot in enumerate(slots)
    ]


def _nbytes(buckets: Sequence[Bucket]) -> int:
    return sum([bucket.nbytes for bucket in buckets])


def _digest(slots: Sequence[Slot]) -> int:
    return hash(tuple([(slot.length, digest(slot.dtype)) for slot in slots]))
