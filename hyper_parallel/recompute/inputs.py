"""What a block was called with, kept for its replay."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from hyper_parallel.platform.api import Platform, Tensor
from hyper_parallel.platform.api.recompute import Parked
from hyper_parallel.platform.common import replay
from hyper_parallel.recompute.nests import rebuild


class _Input:
    """One tensor: dropped by the block around this one, parked on the host, or simply held."""

    def __init__(self, platform: Platform, tensor: Tensor, swap: bool, earlier: Inputs | None) -> None:
        self.platform, self.shape = platform, tuple(tensor.shape)
        self.requires_grad, self.version = platform.autograd.requires_grad(tensor), platform.memory.version(tensor)
        self.source = weakref.ref(tensor)
        self.held: Tensor | None = None
        self.parked: Parked | None = None
        self.from_outer: Callable[[], Tensor] | None = None
        if replay.current_pass() is not None:
            self.from_outer = replay.saved(tensor)
            return
        # Tables and masks need no gradient. Every block shares them, so a copy would free nothing.
        if swap and self.requires_grad:
            self.parked = (earlier and earlier.parked_copy_of(tensor)) or platform.recompute.park(tensor)
        if self.parked is None:
            self.held = tensor

    def restore(self, block: str) -> Tensor:
        if self.held is None:
            fetch = self.parked.fetch if self.parked else self.from_outer
            assert fetch is not None
            return self.platform.recompute.stand_in(fetch(), self.requires_grad)
        if self.platform.memory.version(self.held) != self.version:
            raise RuntimeError(
                f"An input of {block}, of shape {self.shape}, has been modified by an inplace operation, so the block "
                "cannot be recomputed from it. Use the out-of-place form of that operation."
            )
        return self.platform.recompute.stand_in(self.held, True) if self.requires_grad else self.held


class Inputs:
    _last_swapped: Callable[[], Inputs | None] = staticmethod(lambda: None)

    def __init__(self, platform: Platform, arguments: Any, swap: bool) -> None:
        self._platform = platform
        self._tensors: dict[int, _Input] = {}
        self._earlier = Inputs._last_swapped if swap else lambda: None

        def keep(value: Any) -> Any:
            if not platform.memory.is_tensor(value):
                return value
            if id(value) not in self._tensors:
                self._tensors[id(value)] = _Input(platform, value, swap, self._earlier())
            return self._tensors[id(value)]

        # The containers are copies, so a replay that appends to a list does not reach the caller's.
        self._arguments = rebuild(arguments, keep)
        if any(kept.parked for kept in self._tensors.values()):
            Inputs._last_swapped = weakref.ref(self)

    def includes(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors and self._tensors[id(tensor)].source() is tensor

    def parked_copy_of(self, tensor: Tensor) -> Parked | None:
        """An encoder's output goes to every decoder block, and needs one host copy only."""
        if self.includes(tensor) and self._tensors[id(tensor)].version == self._platform.memory.version(tensor):
            return self._tensors[id(tensor)].parked
        return None

    def restore(self, block: str) -> Any:
        """The arguments again. Those of the block that backward comes to next start on their way."""
        tensors = {id(kept): kept.restore(block) for kept in self._tensors.values()}
        if earlier := self._earlier():
            for kept in earlier._tensors.values():
                if kept.parked:
                    kept.parked.prefetch()
        return rebuild(self._arguments, lambda value: tensors[id(value)] if isinstance(value, _Input) else value)
