"""Which tensors count as being on the NPU.

On Ascend every op, even a view, runs on the NPU and first moves its inputs there for good. A new Parameter or Tensor
lies on the host only until then, so it counts as the NPU's. The host's are those that were put there on purpose.
"""

from __future__ import annotations

import threading
import weakref

from mindspore import Tensor

from hyper_parallel.platform.mindspore import private
from hyper_parallel.transport.arrays import Array

_MOST_STAGED = 1 << 26  # bytes. Page-locked memory is scarce, so a whole weight takes none
_addresses: dict[int, set[object]] = {}  # of our host tensors, each with a token for every live array there
_lock = threading.RLock()  # a collection can run `_forget` at any point, on any thread


def on_ascend() -> bool:
    return bool(private.device_target() == "Ascend")


def keep_on_host(tensor: Tensor, array: Array) -> None:
    """For as long as the array under it lives. It goes by address, so it holds for aliases too."""
    address, token = tensor.untyped_storage().data_ptr(), object()
    with _lock:
        tokens = _addresses.get(address, set())
        tokens.add(token)
        _addresses[address] = tokens
    weakref.finalize(array, _forget, address, token)


def _forget(address: int, token: object) -> None:
    with _lock:
        _addresses[address].discard(token)
        if not _addresses[address]:
            _addresses.pop(address, None)


def is_bound_for_npu(tensor: Tensor) -> bool:
    """Whether it still lies on the host, but only because no op has met it."""
    if private.device_target() != "Ascend" or tensor.has_init or tensor.device != "CPU":
        return False
    return tensor.untyped_storage().data_ptr() not in _addresses and not tensor.is_pinned()


def settled(tensor: Tensor) -> Tensor:
    """The same tensor, moved now. An op would move only the alias that it was given, and so part the two."""
    if is_bound_for_npu(tensor):
        tensor.data = tensor.data.to("Ascend")
    return tensor


def uploaded(host: Tensor) -> Tensor:
    """Without waiting, so nothing else may write to `host`. MindSpore holds the source until it has been read."""
    return (host.pin_memory() if 0 < host.nbytes <= _MOST_STAGED else host).to("Ascend", non_blocking=True)
