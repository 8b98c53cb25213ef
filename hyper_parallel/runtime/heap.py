"""Has the C library keep freed memory, since a step would otherwise pay a page fault for each 4 KiB that it writes."""

from __future__ import annotations

import ctypes
import functools
import os
import platform

from hyper_parallel.transport.pool import POOL

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@functools.cache
def keep_freed_pages() -> None:
    """For the rest of the process. Whoever has tuned malloc themselves keeps their settings."""
    is_tuned = any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not (is_tuned or "malloc" in os.environ.get("GLIBC_TUNABLES", "")):
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # what loading has left behind
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        POOL.is_needed = False
