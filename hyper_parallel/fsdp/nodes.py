"""The engine's part of the autograd graph: `shards -> Wait -> token -> Gather -> whole weights`.

Gather's backward starts a reduction, and Wait's, which comes last, finishes them all. So reducing overlaps with
backward, and the gradients still reach the shards through the framework's own autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hyper_parallel.fsdp.backward import Backward, current_backward
from hyper_parallel.fsdp.param import FSDPParam
from hyper_parallel.fsdp.param_group import Call, FSDPParamGroup, Trace
from hyper_parallel.platform import Tensor, autograd, memory
from hyper_parallel.platform.api.tensor import Location


class Wait:
    def __init__(self, trace: Trace, units: list[FSDPParamGroup], parameters: list[FSDPParam], replayed: bool) -> None:
        self._trace, self._position = trace, len(trace)
        self._units, self._parameters, self._replayed = units, parameters, replayed
        self._zero = memory.zeros((1,), "float32", units[0].options.device)
        self._is_called = False
        self.on_backward: Callable[[], None] | None = None

    def token_gradient(self) -> Tensor | None:
        """MindSpore skips a node that gets no gradient. One is enough, and more would be summed."""
        was_called, self._is_called = self._is_called, True
        return None if was_called else self._zero

    def forward(self, *shards: Tensor) -> Sequence[Tensor]:
        return (memory.alias(self._zero),)

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        self._is_called = False
        delivered: list[Tensor | None] = autograd.untraced(self._deliver)
        return delivered

    def _deliver(self) -> list[Tensor | None]:
        backward = _running_backward()
        backward.advance(self._trace, self._position)
        if self.on_backward:
            self.on_backward()
        return backward.deliver(self._units, self._parameters, self._replayed)


class Gather:
    def __init__(self, trace: Trace, call: Call, wait: Wait) -> None:
        self._trace, self._call, self._wait = trace, call, wait

    def forward(self, *token: Tensor) -> Sequence[Tensor]:
        return list(map(memory.alias, self._call.weights))

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        call = self._call
        trainable = dict(zip(call.unit.parameters, grads))
        if len(trainable) != len(call.trainable):
            trainable = {parameter: trainable[parameter] for parameter in call.trainable}
        autograd.untraced(_running_backward().reduce, self._trace, call, trainable)
        return (self._wait.token_gradient(),)


class SwappedWeight:
    """Stands in the graph for a view of a whole weight, so that the weight can be freed."""

    __slots__ = ("_call", "_index", "_location", "_trace")

    def __init__(self, trace: Trace, call: Call, index: int, location: Location) -> None:
        self._trace, self._call, self._index, self._location = trace, call, index, location

    def __call__(self) -> Tensor:
        unit = self._call.unit
        if (held := unit.unsharded.for_backward) and held.call is self._call:
            return memory.view_at(held.weights[self._index], self._location)
        return autograd.untraced(self._restore)

    def _restore(self) -> Tensor:
        call, weights = self._call, self._call.weights
        if not weights:
            if backward := current_backward():
                backward.advance(self._trace, call.closed_at)
            weights = backward.hold(call.unit).weights if backward else call.unit.unsharded.wait_for_unshard()
        return memory.view_at(weights[self._index], self._location)


def _running_backward() -> Backward:
    backward = current_backward()
    assert backward, "autograd calls a node's backward"
    return backward
