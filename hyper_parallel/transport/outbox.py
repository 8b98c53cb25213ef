"""The blocks of shared memory in which a rank leaves data for others to read."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict

from hyper_parallel.transport import segments
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.pool import size_class


def block_size(nbytes: int) -> int:
    return -(-size_class(max(nbytes, segments.PAGE)) // segments.PAGE) * segments.PAGE


class Block:
    __slots__ = ("home", "memory", "offset", "readers", "used")

    def __init__(self, offset: int, memory: Array, home: list[Block]) -> None:
        self.offset, self.memory, self.home = offset, memory, home
        self.readers: list[int] = []  # a countdown: popping is atomic, and decrementing is not
        self.used = True

    def release(self) -> None:
        """One reader is done."""
        if not self.readers.pop():
            self.home.append(self)


class Outbox:
    """One segment that grows by a block at a time. An offset is never used twice, so it names its block."""

    def __init__(self, segment: int) -> None:
        self.blocks: dict[int, Block] = {}
        self._segment, self._end = segment, 0
        self._free: defaultdict[int, list[Block]] = defaultdict(list)
        self._growing = threading.Lock()

    def reuse(self, size: int) -> Block | None:
        try:
            return self._free[size].pop()
        except IndexError:
            return None

    def grow(self, size: int) -> Block:
        with self._growing:
            segments.reserve(self._segment, self._end, size)
            offset, self._end = self._end, self._end + size
        memory = segments.map_segment(self._segment, offset, size, populate=True)
        return self.blocks.setdefault(offset, Block(offset, memory, self._free[size]))

    def bytes_in_flight(self) -> int:
        return sum(block.memory.size for block in list(self.blocks.values()) if block.readers)

    def clear(self) -> None:
        self.blocks.clear()
        while self._free:
            self._free.popitem()[1].clear()

    def drop_idle(self) -> list[int]:
        """Free the blocks that have lain unused since the last call, and return their offsets."""
        dropped = []
        for free in list(self._free.values()):
            for block in list(free):
                was_used, block.used = block.used, False
                if not was_used:
                    with contextlib.suppress(ValueError):  # another thread has just taken it
                        free.remove(block)
                        segments.discard(self.blocks.pop(block.offset).memory)
                        dropped.append(block.offset)
        return dropped
