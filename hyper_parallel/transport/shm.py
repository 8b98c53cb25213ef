"""The transport for ranks on one host: two copies through shared memory, and no thread or framework.

Starting a call packs this rank's data into a block of its own outbox, and posts a note (tag, offset, size) to each
reader. Waiting collects the peers' notes, copies or reduces straight out of their blocks, and releases them. `mailbox`
carries the notes, `segments` owns the blocks, and `plan` says where each tensor lies in one. Where all
ranks have the C library, `slots` takes the small collectives.

What must stay true:
- A collective is one round, and starting it waits for no peer's data. So calls may be waited for in any order.
- A block is written before its note is posted, and is not reused until each of its readers has released it.
- Data is taken only under its tag, which covers all earlier calls. Ranks that diverged wait, and never mix data.
- Every rank reduces the parts in the group's order, so that all get the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from hyper_parallel.transport.api import Channel, Message, Wait
from hyper_parallel.transport.arrays import Array, ReduceOp, reduce_into
from hyper_parallel.transport.divergence import Failure
from hyper_parallel.transport.mailbox import Mailbox
from hyper_parallel.transport.monitor import Monitor
from hyper_parallel.transport.plan import LARGE_BYTES, Bundle, GatherPlan, Move, Plan, unpack
from hyper_parallel.transport.pool import POOL
from hyper_parallel.transport.segments import block_size
from hyper_parallel.transport.shmem import Boards, open_boards
from hyper_parallel.transport.slots import Slots

_BEYOND_CACHE = 4 << 20


class ShmTransport:
    def __init__(self, monitor: Monitor) -> None:
        self.mailbox = Mailbox(monitor, range(monitor.size))
        self.boards: Boards | None = None
        self._monitor = monitor

    def open_library(self) -> None:
        """All ranks call it together, before any makes a channel."""
        self.boards = open_boards(self._monitor, self.mailbox)

    def channel(self, ranks: tuple[int, ...]) -> Channel:
        return ShmChannel(self.mailbox, ranks, self.boards.reduce_into if self.boards else reduce_into)

    def slots(self, ranks: tuple[int, ...]) -> Slots | None:
        return Slots(self.boards, self.mailbox, self._monitor, ranks) if self.boards else None

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Wait:
        mailbox = self.mailbox
        readers: dict[tuple[int, int], tuple[Array, list[int]]] = {}
        for peer, array, tag in sends:  # an array for several peers is staged once
            readers.setdefault((id(array), tag), (array, []))[1].append(peer)
        for (_, tag), (array, peers) in readers.items():
            offset = 0
            if array.size:
                block = mailbox.stage(block_size(array.nbytes), len(peers))
                block.memory[: array.nbytes], offset = array.view(np.uint8), block.offset
            mailbox.post(peers, tag, offset, array.nbytes)

        def wait() -> None:
            for peer, array, tag in receives:
                offset, nbytes = mailbox.collect(peer, tag)
                if nbytes != array.nbytes:
                    text = (
                        f"rank {peer} sent {nbytes} bytes where rank {mailbox.rank} expects {array.nbytes}. Sender and "
                        "receiver must agree on the sizes, dtypes and order of their messages."
                    )
                    self._monitor.fail(Failure("divergence", text))
                if nbytes:
                    array.view(np.uint8)[:] = mailbox.view(peer, offset, nbytes)[:nbytes]
                    mailbox.release(peer, offset, nbytes)

        return wait

    def abort(self) -> None:
        self.mailbox.abort()

    def close(self) -> None:
        self.mailbox.close()
        if self.boards:
            self.boards.memory = None


class ShmChannel:
    def __init__(self, mailbox: Mailbox, ranks: tuple[int, ...], reduce: Callable[..., None]) -> None:
        self._reduce_into = reduce
        self._mailbox, self._ranks, self._index = mailbox, ranks, ranks.index(mailbox.rank)
        self._peers = [rank for rank in ranks if rank != mailbox.rank]
        self._others = [(ranks.index(peer), peer) for peer in self._peers]

    def all_gather(self, plan: GatherPlan, pieces: Sequence[Array], results: Array, tag: int) -> Wait:
        mailbox = self._mailbox
        block = mailbox.stage(plan.block_size, len(self._ranks))
        if plan.nbytes < _BEYOND_CACHE:
            for bundle in plan.bundles:
                bundle.pack(pieces, 0, block.memory)
            mailbox.post(self._peers, tag, block.offset, plan.nbytes)
            unpack(plan.all_moves[self._index], block.memory, results)
        else:
            for bundle, moves in zip(plan.bundles, plan.moves[self._index]):
                _pack_and_keep(bundle, moves, pieces, block.memory, results)
            mailbox.post(self._peers, tag, block.offset, plan.nbytes)
        block.release()

        def wait() -> None:
            for index, peer in self._others:
                offset, nbytes = mailbox.collect(peer, tag)
                unpack(plan.all_moves[index], mailbox.view(peer, offset, nbytes), results)
                mailbox.release(peer, offset, nbytes)

        return wait

    def reduce_scatter(
        self, plan: Plan, wholes: Sequence[Array], results: Array, op: ReduceOp, scale: float, tag: int
    ) -> Wait:
        mailbox, own = self._mailbox, self._index
        for index, peer in self._others:
            block = mailbox.stage(plan.block_size, 1)
            for bundle in plan.bundles:
                bundle.pack(wholes, index, block.memory)
            mailbox.post((peer,), tag, block.offset, plan.nbytes)
        return lambda: self._reduce(plan, wholes, own, results, op, scale, tag)

    def all_reduce(
        self, plan: Plan, inputs: Sequence[Array], results: Array, op: ReduceOp, scale: float, tag: int
    ) -> Wait:
        block = self._mailbox.stage(plan.block_size, len(self._peers))
        for bundle in plan.bundles:
            bundle.pack(inputs, 0, block.memory)
        self._mailbox.post(self._peers, tag, block.offset, plan.nbytes)
        return lambda: self._reduce(plan, inputs, 0, results, op, scale, tag)

    def barrier(self, tag: int) -> None:
        self._mailbox.barrier(self._peers, tag)

    def share(self, nbytes: int, tag: int) -> Array | None:
        return self._mailbox.share(self._ranks, nbytes, tag)

    def _reduce(
        self, plan: Plan, inputs: Sequence[Array], run: int, results: Array, op: ReduceOp, scale: float, tag: int
    ) -> None:
        mailbox, nbytes = self._mailbox, plan.nbytes
        arrivals = []
        for peer in self._peers:
            offset, _ = mailbox.collect(peer, tag)
            arrivals.append((peer, offset, mailbox.view(peer, offset, nbytes)))
        for bundle in plan.bundles:
            own = bundle.in_place(inputs, run)
            if own is None:  # the first two parts are read before the results are written
                own = bundle.pack(inputs, run, results if self._index < 2 else POOL.take(nbytes))
            dtype, start, length, _ = bundle
            parts: list[Array] = []
            for _, _, parcel in arrivals:
                parts.append(np.ndarray(length, dtype, parcel, start))
            parts.insert(self._index, own)
            self._reduce_into(np.ndarray(length, dtype, results, start), parts, op, scale)
        for peer, offset, _ in arrivals:
            mailbox.release(peer, offset, nbytes)


def _pack_and_keep(bundle: Bundle, moves: list[Move], pieces: Sequence[Array], parcel: Array, results: Array) -> None:
    """Copy this rank's pieces into the parcel and the results, a large one by slices, so that it is fetched once."""
    piece = bundle.in_place(pieces, 0)
    if piece is None or not moves:
        unpack(moves, bundle.pack(pieces, 0, parcel).view(np.uint8), results)
        return
    source, packed, kept = piece.view(np.uint8), bundle.within(parcel).view(np.uint8), results[moves[0][0]]
    for start in range(0, source.size, LARGE_BYTES):
        end = start + LARGE_BYTES
        packed[start:end] = source[start:end]
        kept[start:end] = source[start : min(end, kept.size)]  # a whole may end within this piece
