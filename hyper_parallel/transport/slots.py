"""Small collectives through the slots of the C library: one call starts each, and one finishes it.

It keeps the rules of `shm`, and gives the same bits. The mailbox still serves for all that is slow or rare:
- A wait that the library gives up on goes on there, where it sleeps, notices a failure and can be interrupted.
- A rank with no free slot sends the same bytes in a block of its outbox, so starting never waits for a reader.
"""

from __future__ import annotations

import ctypes
from functools import partial

from hyper_parallel.errors import CommunicationError
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.mailbox import Mailbox
from hyper_parallel.transport.monitor import Monitor
from hyper_parallel.transport.segments import Block, block_size
from hyper_parallel.transport.shmem import POSTED_TO_SLEEPERS, Boards, address_of, tag_of, window


class Slots:
    """For one group. A `call` comes from a `Layout` of this `group`, and its inputs are not read after `start`."""

    def __init__(self, boards: Boards, mailbox: Mailbox, monitor: Monitor, ranks: tuple[int, ...]) -> None:
        self._boards, self._mailbox, self._monitor, self._ranks = boards, mailbox, monitor, ranks
        self._index = ranks.index(mailbox.rank)
        self._peers = {rank: index for index, rank in enumerate(ranks) if rank != mailbox.rank}
        self.group = boards.describe_group(ranks, self._index, mailbox.is_crowded)
        self._post, self._finish = boards.functions["post"], boards.functions["finish"]

    def start(self, call: bytes, nbytes: int, doing: str) -> Block | None:
        """Returns the block that took the place of a slot, if one did."""
        if (_mapped := self._boards.memory) is None:
            raise _destroyed(doing)
        if not (outcome := self._post(call)):
            return None
        if outcome == POSTED_TO_SLEEPERS:
            self._monitor.watch(partial(self._mailbox.wake, self._peers), doing, self._ranks)
            return None
        return self._monitor.watch(partial(self._post_in_a_block, call, max(1, nbytes)), doing, self._ranks)

    def finish(self, call: bytes, block: Block | None, results: Array, doing: str) -> None:
        if (_mapped := self._boards.memory) is None:
            raise _destroyed(doing)
        if block or self._monitor.failure or not self._finish(call, window(results), None):
            self._monitor.watch(partial(self._wait_in_the_mailbox, call, block, results), doing, self._ranks)

    def _post_in_a_block(self, call: bytes, nbytes: int) -> Block:
        block = self._mailbox.stage(block_size(nbytes), len(self._ranks))
        self._boards.functions["pack"](call, address_of(block.memory))
        self._mailbox.post(list(self._peers), tag_of(call), block.offset, nbytes)
        return block

    def _wait_in_the_mailbox(self, call: bytes, block: Block | None, results: Array) -> None:
        mailbox, add_sleepers, tag = self._mailbox, self._boards.functions["add_sleepers"], tag_of(call)
        elsewhere = (ctypes.c_void_p * len(self._ranks))()
        elsewhere[self._index] = address_of(block.memory) if block else None
        borrowed: list[tuple[int, tuple[int, int], Array]] = []

        def done() -> bool:
            for peer, index in self._peers.items():
                if place := mailbox.take(peer, tag):
                    borrowed.append((peer, place, view := mailbox.view(peer, *place)))
                    elsewhere[index] = address_of(view)
            return bool(self._finish(call, window(results), elsewhere))

        add_sleepers(self.group, 1)
        try:
            mailbox.wait_until(done, list(self._peers))
        finally:
            add_sleepers(self.group, -1)
        for peer, place, _ in borrowed:
            mailbox.release(peer, *place)
        if block:
            block.release()


def _destroyed(doing: str) -> CommunicationError:
    return CommunicationError(f"The process group was destroyed while {doing}. Make the mesh, and what uses it, again.")
