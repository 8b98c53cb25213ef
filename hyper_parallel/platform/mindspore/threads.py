"""How many threads MindSpore's CPU kernels may use. It can be told, but not asked."""

from __future__ import annotations

import functools
from collections.abc import Callable

from hyper_parallel.platform.mindspore import private
from hyper_parallel.transport.cores import usable_cores

_told: int | None = None


def kernel_threads() -> int:
    return _told or _untold()


@functools.cache
def _untold() -> int:
    """A limit that was set before this import is unknown, so it may be one."""
    return 1 if private.RuntimeConf.get_instance().is_op_threads_num_configured() else usable_cores()


def _listen(native: Callable[..., object], conf: object, count: int) -> object:
    global _told
    _told = max(1, count)  # with none of its own, the caller runs the kernels
    return native(conf, count)


private.wrap(private.SET_THREADS, _listen)
