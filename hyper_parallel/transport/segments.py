"""Shared memory with no name: only processes that are handed it can reach it, and it ends with the last of them.

It is not in /dev/shm, so the size of that does not matter.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import weakref
from typing import Any

import numpy as np

from hyper_parallel.transport.arrays import Array

PAGE = mmap.PAGESIZE


# Python's mmap keeps a descriptor for each mapping, and a deep model would run out of them.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def new_segment() -> int:
    """The descriptor of an empty segment."""
    if not hasattr(os, "memfd_create"):
        raise OSError(errno.ENOSYS, "this system has no memfd_create")
    segment = os.memfd_create("hyper_parallel")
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
