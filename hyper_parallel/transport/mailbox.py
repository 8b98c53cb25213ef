"""Data, signals and segments between the ranks of one host.

A sender copies its data into its outbox and writes a short note into the reader's pipe, so no rank ever needs another
to be listening. The pipe is also the memory fence: what was written before a note is seen by whoever has read it, on
Arm as on x86.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import socket
import struct
import sys
import termios
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence

from hyper_parallel.transport import segments
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.cores import usable_cores
from hyper_parallel.transport.handshake import receive_descriptors, swap_descriptors
from hyper_parallel.transport.monitor import Monitor
from hyper_parallel.transport.segments import Block, Outbox, block_size
from hyper_parallel.transport.wire import close_on_fork

LOWEST, HIGHEST = -(2**63), 2**63 - 1
_NOTE = struct.Struct("iiqqq")  # kind, sender, tag, and two numbers
_DATA, _DONE, _DROPPED, _SET, _ADD, _WAKE = range(6)
_READ_BYTES = 256 * _NOTE.size
_PIPE_BYTES = 1 << 18
_PROMPT_BYTES = 1 << 16  # the sender hears at once that a block this large is free; else with the next note
_MOST_HELD_BACK = 32 * _NOTE.size  # well under PIPE_BUF, so that a write is atomic

_SPIN_SECONDS = 0.005  # waking a sleeping core takes longer than most waits
_CROWDED_SPIN_SECONDS = 0.0001  # with more ranks than cores
_NAP_MILLISECONDS = 50
_IDLE_SECONDS = 5.0
_MANY_BLOCKS, _MANY_BYTES = 1024, 256 << 20  # in flight; beyond these a sender gives its readers time to catch up


class SignalValues:
    """64-bit integers, all zero at first."""

    def __init__(self, count: int) -> None:
        self.values = [0] * count

    def change(self, index: int, value: int, add: bool) -> None:
        self.values[index] = (self.values[index] + value - LOWEST) % 2**64 + LOWEST if add else value


class Mailbox:
    def __init__(self, monitor: Monitor, ranks: Sequence[int]) -> None:
        """All of `ranks` make theirs together. Raises NoSharedMemory on all of them if it cannot work."""
        self.rank = monitor.rank
        self.signals: weakref.WeakValueDictionary[int, SignalValues] = weakref.WeakValueDictionary()
        with contextlib.ExitStack() as self._resources:
            theirs = swap_descriptors(monitor, ranks, self._open)
            self._resources = self._resources.pop_all()
        self._pipes = {peer: self._own(pipe) for peer, (pipe, _, _) in theirs.items()}
        self._outboxes = {peer: self._own(outbox) for peer, (_, outbox, _) in theirs.items()}
        self._slots = {peer: self._own(slot) for peer, (_, _, slot) in theirs.items()}
        self._held_back = dict.fromkeys(theirs, b"")
        self._mapped: dict[int, dict[int, Array]] = {peer: {} for peer in theirs}
        self._arrived: dict[tuple[int, int], tuple[int, int]] = {}
        self._handed: dict[int, tuple[str, list[int]]] = {}
        self._reading = threading.Lock()
        crowded = self.is_crowded = len(ranks) > usable_cores()
        self._spin, self._eager_reads = (_CROWDED_SPIN_SECONDS, range(1)) if crowded else (_SPIN_SECONDS, range(16))
        self._swept = time.monotonic()
        self._aborted = self.closed = False
        monitor.on_tick(self._tend)

    def _open(self) -> list[int]:
        reader, writer = os.pipe()
        self._inbox = close_on_fork(self._resources.enter_context(open(reader, "rb", buffering=0)))  # noqa: SIM115
        os.set_blocking(reader, False)
        os.set_blocking(self._own(writer), False)
        segment = self._own(segments.new_segment())
        self._outbox = Outbox(segment)
        with contextlib.suppress(OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._slot, slot = map(self._resources.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        return [writer, segment, slot.fileno()]

    def _own(self, descriptor: int) -> int:
        self._resources.callback(os.close, descriptor)
        return descriptor

    def abort(self) -> None:
        self._aborted = True

    def close(self) -> None:
        self._aborted = self.closed = True
        self._pipes.clear()
        self._mapped.clear()
        self._resources.close()
        self._outbox.clear()

    def stage(self, size: int, readers: int) -> Block:
        """A block to fill and post. `size` comes from `block_size`. It is reused after `readers` releases."""
        block = self._outbox.reuse(size) or self._find_block(size)
        block.readers += range(readers)
        block.used = True
        return block

    def post(self, peers: Sequence[int], tag: int, offset: int = 0, nbytes: int = 0) -> None:
        """Tell the peers of data in the block at `offset`. With no bytes it is a bare note."""
        note = _NOTE.pack(_DATA, self.rank, tag, offset, nbytes)
        for peer in peers:
            self._write(peer, note)

    def collect(self, peer: int, tag: int) -> tuple[int, int]:
        """Wait for what the peer posts under a tag, and return its offset and bytes."""
        key, arrived = (peer, tag), self._arrived
        for _ in self._eager_reads:  # in step, the peer is microseconds away, which is what a wait takes to set up
            if key in arrived:
                return arrived.pop(key)
            self.read_notes()
        if key not in arrived:
            self.wait_until(lambda: key in arrived, (peer,))
        return arrived.pop(key)

    def take(self, peer: int, tag: int) -> tuple[int, int] | None:
        """What `collect` would return, if its note has been read."""
        return self._arrived.pop((peer, tag), None)

    def wake(self, peers: Iterable[int]) -> None:
        """Make those that sleep in `wait_until` look again."""
        note = _NOTE.pack(_WAKE, self.rank, 0, 0, 0)
        for peer in peers:
            with contextlib.suppress(BrokenPipeError):  # it has seen what it waited for, and left
                self._write(peer, note)

    def view(self, peer: int, offset: int, nbytes: int) -> Array:
        """The peer's block, until `release`."""
        try:
            return self._mapped[peer][offset]
        except KeyError:
            memory = segments.map_segment(self._outboxes[peer], offset, block_size(nbytes), populate=True)
            return self._mapped[peer].setdefault(offset, memory)

    def release(self, peer: int, offset: int, nbytes: int) -> None:
        note = _NOTE.pack(_DONE, self.rank, 0, offset, 0)
        if nbytes < _PROMPT_BYTES and len(self._held_back[peer]) < _MOST_HELD_BACK:
            self._held_back[peer] += note
        else:
            with contextlib.suppress(BrokenPipeError):  # a sender may finish before its readers
                self._write(peer, note)

    def signal(self, peer: int, tag: int, index: int, value: int, *, add: bool) -> None:
        """Change one of the values that the peer keeps in `signals[tag]`. Only the keeper writes, so adding is safe."""
        if peer != self.rank:
            self._write(peer, _NOTE.pack(_ADD if add else _SET, self.rank, tag, index, value))
            return
        self.read_notes()
        with self._reading:
            self.signals[tag].change(index, value, add)

    def barrier(self, peers: Sequence[int], tag: int) -> None:
        self.post(peers, tag)
        for peer in peers:
            self.collect(peer, tag)

    def share(self, ranks: Sequence[int], nbytes: int, tag: int) -> Array:
        """Zeros that all of `ranks`, calling together, see alike. They are freed when the last rank lets go."""
        peers = [rank for rank in ranks if rank != self.rank]
        nbytes = max(1, nbytes)
        if self.rank == ranks[0]:
            self._hand_out_segment(peers, nbytes, tag)
        self.barrier(peers, tag)
        with self._reading:
            while tag not in self._handed:
                data, descriptors = receive_descriptors(self._slot, 1)
                number, _, trouble = data.decode().partition(" ")
                self._handed[int(number)] = trouble, descriptors
        trouble, descriptors = self._handed.pop(tag)
        if not descriptors:
            raise MemoryError(trouble or "Cannot receive shared memory: too many open files. Raise `ulimit -n`.")
        try:
            return segments.map_segment(descriptors[0], 0, nbytes)
        finally:
            os.close(descriptors[0])

    def _hand_out_segment(self, peers: Sequence[int], nbytes: int, tag: int) -> None:
        trouble, descriptors = "", [segments.new_segment()]
        try:
            segments.reserve(descriptors[0], 0, nbytes)
        except MemoryError as error:
            trouble = str(error)
            os.close(descriptors.pop())
        self._handed[tag] = trouble, descriptors
        for peer in peers:
            with socket.socket(fileno=os.dup(self._slots[peer])) as slot:
                socket.send_fds(slot, [f"{tag} {trouble}".encode()], descriptors)

    def wait_until(self, done: Callable[[], bool], peers: Sequence[int]) -> None:
        """Read notes until `done`, which some of `peers` must bring about."""
        inbox = select.poll()
        inbox.register(self._inbox, select.POLLIN)
        sleep_from = time.monotonic() + self._spin
        while True:
            if inbox.poll(0):
                self.read_notes()
            if done():
                return
            if self._aborted:
                raise ConnectionAbortedError("the job has failed")
            if time.monotonic() < sleep_from:
                os.sched_yield()
            elif not inbox.poll(_NAP_MILLISECONDS) and all(map(self._has_left, peers)):
                self.read_notes()
                if not done():
                    raise ConnectionResetError("it has left the job")

    def read_notes(self) -> None:
        with self._reading:
            while notes := self._inbox.read(_READ_BYTES):
                for kind, peer, tag, first, second in _NOTE.iter_unpack(notes):
                    if kind == _DATA:
                        self._arrived[peer, tag] = first, second
                    elif kind == _DONE:
                        self._outbox.blocks[first].release()
                    elif kind == _DROPPED:
                        self._mapped[peer].pop(first, None)
                    elif kind != _WAKE and (values := self.signals.get(tag)) is not None:
                        values.change(first, second, kind == _ADD)
                if len(notes) < _READ_BYTES:
                    break

    def _write(self, peer: int, note: bytes) -> None:
        notes, self._held_back[peer] = self._held_back[peer] + note, b""
        while True:
            try:
                os.write(self._pipes[peer], notes)
                return
            except BlockingIOError:
                if self._aborted:
                    raise ConnectionAbortedError("the job has failed") from None
                self.read_notes()  # the peer may be stuck in the same way
                time.sleep(0.001)

    def _has_left(self, peer: int) -> bool:
        pipe = select.poll()
        pipe.register(self._pipes[peer], select.POLLERR)
        return bool(pipe.poll(0))

    def _find_block(self, size: int) -> Block:
        self.read_notes()
        if block := self._outbox.reuse(size):
            return block
        crowded = len(self._outbox.blocks) > _MANY_BLOCKS
        # Only for a while: the readers may be waiting for something that this rank has yet to do.
        for _ in range(1 if crowded else 50 if self._outbox.bytes_in_flight() > _MANY_BYTES else 0):
            time.sleep(0.001)
            self.read_notes()
            if block := self._outbox.reuse(size):
                return block
        return self._outbox.grow(size)

    def _tend(self) -> None:
        """On the monitor's thread: keep the pipe from filling while this rank is busy, and free idle blocks."""
        waiting = int.from_bytes(fcntl.ioctl(self._inbox, termios.FIONREAD, bytes(4)), sys.byteorder)
        sweep = time.monotonic() - self._swept > _IDLE_SECONDS
        if sweep or waiting > _READ_BYTES // 2:
            self.read_notes()
        if sweep:
            self._swept = time.monotonic()
            for offset in self._outbox.drop_idle():
                for pipe in self._pipes.values():
                    with contextlib.suppress(OSError):  # at worst the peer keeps an empty mapping
                        os.write(pipe, _NOTE.pack(_DROPPED, self.rank, 0, offset, 0))
