"""Tensors between the host and a device, with no wait on the host: uploads, and checks of values that come back later.

Reading a device's tensor stalls the host until the device has caught up, and the device then idles until the host has
launched more. So a check waits in a queue instead, and raises from a later call, as the device's own asserts do. On the
CPU it runs at once.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar, runtime_checkable

from hyper_parallel.platform import autograd, get_platform, memory
from hyper_parallel.platform.api import Tensor
from hyper_parallel.platform.api.device import Event
from hyper_parallel.platform.common.tree import tree_map

V = TypeVar("V")

_checks: deque[tuple[Event, list[Tensor], Callable[..., object]]] = deque()


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: str, /) -> object: ...


def uploaded(value: V, device: str) -> V:
    """`value` with its tensors on this rank's `device`, each moved once. Gradients flow back to them."""
    return value if device == "cpu" else _uploaded(value, device, {})


def _uploaded(value: V, device: str, copies: dict[int, Tensor]) -> V:
    def moved(item: _Movable) -> object:
        if memory.is_tensor(item):
            if id(item) not in copies and memory.device_of(item) != "meta":
                copies[id(item)] = get_platform().device.upload(item, device)
            return copies.get(id(item), item)
        # A tuple that can move itself knows best: a packed sequence keeps its sizes on the host.
        return item.to(device) if isinstance(item, tuple) else tree_map(moved, item)

    return tree_map(moved, value, _Movable)


def check_later(check: Callable[..., object], tensors: Sequence[Tensor]) -> None:
    """Call `check` with the tensors' present values as arrays, once they have reached the host."""
    autograd.untraced(_queue, check, tensors)


def _queue(check: Callable[..., object], tensors: Sequence[Tensor]) -> None:
    kind = next((kind for kind in map(memory.device_of, tensors) if kind != "cpu"), None)
    if kind is None:
        check(*map(memory.to_numpy, tensors))
        return
    device = get_platform().device
    hosts = [memory.empty(tuple(t.shape), memory.dtype_name(t), "cpu", pinned=True) for t in tensors]
    device.copy_async(hosts, tensors)
    _checks.append((device.current_stream(kind).record_event(), hosts, check))
    while _checks and _checks[0][0].query():
        _run_oldest()


def finish_checks() -> None:
    """Wait for the values of all queued checks, and run them."""
    if _checks and not _checks[-1][0].query():
        _checks[-1][0].synchronize()  # on one stream, the others have then ended too
    while _checks:
        if not _checks[0][0].query():
            _checks[0][0].synchronize()
        _run_oldest()


def forget_checks() -> None:
    _checks.clear()


def _run_oldest() -> None:
    _, hosts, check = _checks.popleft()
    try:
        check(*map(memory.to_numpy, hosts))
    except Exception:
        _checks.clear()  # one fault is often seen by several
        raise
