"""Replays on torch."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.torch import private


class TorchRecompute:
    def conditions(self, module: Module) -> Callable[[], AbstractContextManager[object]]:
        casts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled())
            for kind in ("cpu", *_accelerators())
        ]
        return functools.partial(_recording, casts)

    def random_state(self) -> Any:
        return torch.get_rng_state(), [(kind, getattr(torch, kind).get_rng_state()) for kind in _accelerators()]

    def set_random_state(self, state: Any) -> None:
        torch.set_rng_state(state[0])
        for kind, device_state in state[1]:
            getattr(torch, kind).set_rng_state(device_state)

    def repeatable_draws(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def state_tables(self, module: Module) -> Sequence[dict[str, Tensor | None]]:
        return (vars(module)[private.BUFFERS],)

    def stand_in(self, tensor: Tensor, requires_grad: bool) -> Tensor:
        return tensor.detach().requires_grad_(requires_grad)

    def before_backward(self, tensor: Tensor, callback: Callable[[], None]) -> None:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(lambda grads: callback())

    def park(self, tensor: Tensor) -> _Parked | None:
        if tensor.is_leaf or type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return None
        return _Parked(tensor.detach()) if tensor.nbytes == tensor.untyped_storage().nbytes() > 0 else None

    def uncompiled(self, function: Callable[..., Any], *args: Any) -> Any:
        # Nothing is being compiled unless the compiler is loaded, and loading it takes seconds.
        return _uncompiled()(function, *args) if "torch._dynamo" in sys.modules else function(*args)


class _Parked:
    """Both copies run on one side stream, which orders them. On the CPU, torch's streams do nothing."""

    def __init__(self, tensor: Tensor) -> None:
        self.device = tensor.device
        self.back: Tensor | None = None
        self.api, self.side = getattr(torch, tensor.device.type), _side_stream(tensor.device)
        self.host = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, pin_memory=not tensor.is_cpu)
        self._copy(self.host, tensor, on_device=tensor)

    def prefetch(self) -> None:
        if self.back is None:
            host = self.host
            self.back = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device=self.device)
            self.arrived = self._copy(self.back, host, on_device=self.back)

    def fetch(self) -> Tensor:
        self.prefetch()
        back, self.back = self.back, None
        assert back is not None
        self.arrived.wait(self.api.current_stream(self.device))
        return back

    def _copy(self, target: Tensor, source: Tensor, on_device: Tensor) -> Any:
        self.side.wait_stream(self.api.current_stream(self.device))
        with self.api.stream(self.side):
            target.copy_(source, non_blocking=True)
        if not on_device.is_cpu:
            on_device.record_stream(self.side)  # its memory is not handed out again before the copy ends
        done = self.api.Event()
        done.record(self.side)
        return done


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cpu.Stream() if device.type == "cpu" else getattr(torch, device.type).Stream(device)


def _accelerators() -> list[str]:
    return [kind for kind in ("cuda", "npu") if kind in vars(torch) and getattr(torch, kind).is_initialized()]


@contextlib.contextmanager
def _recording(casts: list[tuple[str, torch.dtype, bool, bool]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(True))
        for kind, dtype, enabled, cached in casts:
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled, cached))
        yield


@functools.cache
def _uncompiled() -> Any:
    return torch.compiler.disable(lambda function, *args: function(*args))  # type: ignore[no-untyped-call]
