"""Shared memory with no name: only processes that are handed it can reach it, and it ends with the last of them.

It is not in /dev/shm, so the size of that does not matter.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import platform
import sys
import threading
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.pool import size_class

PAGE = mmap.PAGESIZE
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}  # the system call, for a libc before 2.27
_CLOSE_ON_EXEC = 1


# Python's mmap keeps a descriptor for each mapping, and a deep model would run out of them.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def new_segment() -> int:
    """The descriptor of an empty segment."""
    # A Python that was built against an old libc, as conda-forge's are, lacks os.memfd_create on any system.
    if hasattr(_libc, "memfd_create"):
        segment: int = _libc.memfd_create(b"hyper_parallel", _CLOSE_ON_EXEC)
    elif sys.platform == "linux" and platform.machine() in _MEMFD_CREATE:
        segment = _libc.syscall(ctypes.c_long(_MEMFD_CREATE[platform.machine()]), b"hyper_parallel", _CLOSE_ON_EXEC)
    else:
        raise OSError(errno.ENOSYS, "this system has no memfd_create")
    if segment < 0:
        raise OSError(code := ctypes.get_errno(), f"memfd_create: {os.strerror(code)}")
    os.fchmod(segment, 0o600)
    return segment


def reserve(segment: int, offset: int, nbytes: int) -> None:
    """Back a range with zeros now, so that a shortage is an error here and not SIGBUS at a later write."""
    try:
        if nbytes > os.sysconf("SC_PHYS_PAGES") * PAGE:
            raise OSError(errno.ENOMEM, "the host has less than that in all")
        os.posix_fallocate(segment, offset, nbytes)
    except OSError as error:
        raise _shortage(nbytes, error.errno or errno.ENOMEM, error.strerror) from None


def map_segment(segment: int, offset: int, nbytes: int, *, populate: bool = False) -> Array:
    """A range as bytes. It stays mapped while any array or tensor over it lives; the descriptor may be closed."""
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
    address = _libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, segment, offset)
    if address == -1:
        raise _shortage(nbytes, ctypes.get_errno(), None)
    memory: Any = (ctypes.c_ubyte * nbytes).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, nbytes).atexit = False
    return np.frombuffer(memory, np.uint8)


def discard(mapping: Array) -> None:
    """Give a mapping's pages back to the system, for every process that maps them."""
    _libc.madvise(mapping.ctypes.data, mapping.size, mmap.MADV_REMOVE)


def _shortage(nbytes: int, code: int, reason: str | None) -> MemoryError:
    return MemoryError(
        f"Cannot get {nbytes / 2**20:,.1f} MiB of shared memory: {reason or os.strerror(code)}. Free some memory, "
        "check `ulimit -f` and `ulimit -v`, or set HYPER_PARALLEL_TRANSPORT=gloo."
    )


def block_size(nbytes: int) -> int:
    return -(-size_class(max(nbytes, PAGE)) // PAGE) * PAGE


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
            reserve(self._segment, self._end, size)
            offset, self._end = self._end, self._end + size
        memory = map_segment(self._segment, offset, size, populate=True)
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
                        discard(self.blocks.pop(block.offset).memory)
                        dropped.append(block.offset)
        return dropped
