"""What a router has done since its losses and its load were last taken."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from hyper_parallel.core.callers import outermost_call
from hyper_parallel.platform import Tensor, autograd, memory, ops

# A program that never asks for the loss must not pile calls up. These many are kept though nothing uses their outputs.
MOST_UNUSED, MOST_WITHOUT_GRAPH = 8, 32


class Routed(NamedTuple):
    """One forward, as the losses need it."""

    logits: Tensor  # [sequences, tokens, experts], float32
    counts: Tensor  # [sequences, experts]: the tokens sent to each
    counted: Tensor | None  # [sequences, tokens, 1]: False for padding
    joint_losses: Sequence[Tensor] = ()  # over several layers, of which this is the last


class _Passage:
    """Lies in the graph behind the logits, so it lives as long as anything uses the layer's output."""

    def __init__(self, passed: list[bool]) -> None:
        self._passed = passed

    def __call__(self) -> None:
        self._passed.append(True)


class _Call:
    def __init__(self, routed: Routed, weights: Tensor, is_training: bool) -> None:
        self.routed, self.is_training, self.passed = routed, is_training, list[bool]()
        passage = _Passage(self.passed)
        self._passage, self.has_graph = weakref.ref(passage), autograd.requires_grad(weights)
        if self.has_graph:
            autograd.before_backward(weights, passage)

    @property
    def is_unused(self) -> bool:
        return self._passage() is None


class _Calls:
    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self._has_overflowed = False

    def add(self, call: _Call) -> None:
        self.calls = [earlier for earlier in self.calls if earlier.is_training or not call.is_training]
        unused = [earlier for earlier in self.calls if earlier.is_unused]
        if self._has_overflowed or len(unused) >= (MOST_UNUSED if call.has_graph else MOST_WITHOUT_GRAPH):
            self.calls, self._has_overflowed = [earlier for earlier in self.calls if not earlier.is_unused], True
        self.calls.append(call)

    def end_step(self) -> None:
        """If a backward has run. It has freed what it passed, and the weights of the unused will have changed."""
        if any(call.passed for call in self.calls):
            self.calls = [call for call in self.calls if not (call.passed or call.is_unused)]
            self._has_overflowed = False

    def clear(self) -> None:
        self.calls, self._has_overflowed = [], False

    def take(self) -> list[Routed]:
        if self._has_overflowed:
            warnings.warn(
                "router_loss leaves out earlier forwards: many ran since its last call, and nothing kept their outputs "
                "for backward. Call it after each forward whose loss you want.",
                stacklevel=5,
            )
        calls, self.calls, self._has_overflowed = self.calls, [], False
        # Beside a forward that the loss comes from, one whose output was dropped is no part of the step.
        used = [call for call in calls if not call.is_unused]
        if len(used) > 1:  # only backward can tell whether an output that is still held is a part of the loss
            check = partial(_warn_of_bystanders, [call.passed for call in used])
            autograd.before_backward(used[-1].routed.logits, partial(autograd.after_backward, check))
        return [call.routed for call in used or calls]


def _warn_of_bystanders(passed: list[list[bool]]) -> None:
    if any(passed) and not all(passed):
        warnings.warn(
            "router_loss has counted a forward whose output is still held, but is no part of this loss. Run such a "
            "forward without gradients, or call router_loss right after it and drop the result.",
            stacklevel=2,
        )


class Tally:
    """A copy starts empty, since this holds parts of graphs."""

    def __init__(self) -> None:
        self._recorded, self._unrecorded = _Calls(), _Calls()  # until `router_loss` takes them
        self.load: Tensor | None = None  # by expert, until `balance_experts` takes it
        self.device: str | None = None  # of the last forward
        self._call: object = None  # of the model, in the last forward without gradients
        self.was_recorded = False  # whether any forward was

    def __reduce__(self) -> Any:
        return Tally, ()

    def note(self, routed: Routed, weights: Tensor, is_training: bool) -> None:
        """`weights` are those of the chosen experts: backward reaches the layer through them."""
        self.device = memory.device_of(routed.counts)
        self._recorded.end_step()
        if not autograd.is_recording():
            if (call := autograd.untraced(outermost_call)) is not self._call:  # as in generation, only the last counts
                self._call = call
                self._unrecorded.clear()
            self._unrecorded.add(_Call(routed, memory.alias(weights), is_training))
            return
        self._recorded.add(_Call(routed, weights, is_training))
        self._unrecorded.clear()
        load = ops.sum(routed.counts, 0)
        self.load = load if self.load is None else load + self.load_on(self.device)
        self.was_recorded = True

    def take_calls(self) -> list[Routed]:
        """Those that were recorded for backward. An evaluation gets its own, and leaves those alone."""
        if not self._recorded.calls or (self._unrecorded.calls and not autograd.is_recording()):
            return self._unrecorded.take()
        self._unrecorded.clear()
        return self._recorded.take()

    def load_on(self, device: str) -> Tensor | None:
        if self.load is None or memory.device_of(self.load) == device:
            return self.load
        return memory.copy(self.load, device)  # the model was moved
