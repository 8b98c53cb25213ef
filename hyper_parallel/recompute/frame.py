"""One call of a recomputed block: its first run, which drops what it saves, and the replays that bring that back.

A replay always runs to the block's end, and starts when backward reaches one of the block's outputs. Neither depends
on what a rank happened to save, so all ranks run the block's collectives in the same order.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from hyper_parallel.core.wrap import Args, Kwargs, Method
from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory
from hyper_parallel.platform.common import replay
from hyper_parallel.platform.common.backend import changed_in_place
from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.recompute.selective import KeptLayer
from hyper_parallel.recompute.state import Inputs, State

V = TypeVar("V")


class _Dropped:
    """Stands in the graph for a saved tensor. These are what keeps a frame alive."""

    __slots__ = ("__weakref__", "frame", "spoiled", "value")

    def __init__(self, frame: Frame) -> None:
        self.frame, self.spoiled = frame, False
        self.value: Tensor | None = None

    def __call__(self) -> Tensor:
        if self.value is None:
            self.frame.replay()
        value, self.value = self.value, None
        assert value is not None
        if self.spoiled:
            raise changed_in_place(value.shape)
        return value


class _Trigger:
    """Replays a frame once per backward. It outlives backward with the graph, so by then it must hold nothing."""

    def __init__(self, frame: Frame) -> None:
        self.frame = weakref.ref(frame)
        self.pinned: Frame | None = frame

    def __call__(self) -> None:
        frame, self.pinned = self.frame(), None
        if frame is not None and frame.replayed_in != autograd.backward_id():
            frame.replay()


class Frame:
    def __init__(self, block: Module, function: Method, selective: bool) -> None:
        self.block, self.function, self.selective = block, function, selective
        self.name = type(block).__name__
        self.dropped: list[tuple[weakref.ref[_Dropped], Any]] = []
        self.memory: list[Any] = []
        self.layers: list[KeptLayer | None] = []
        self.replayed_in: int | None = -1

    def run(self, args: Args, kwargs: Kwargs, swap_inputs: bool, steady: dict[str, bool]) -> Any:
        self.inputs = Inputs((args, kwargs), swap_inputs)
        self.state = State(self.block, steady)
        self.autocast_state = autograd.autocast_state(self.block)
        self.rng_state = get_platform().device.rng_state()
        first = FirstRun(self, replay.current_pass())
        try:
            output = self._call(first, args, kwargs)
        finally:
            for layer in self.layers:
                if layer:
                    layer.settle()
        self.state.after_forward()
        if not first.replaying:
            trigger = _Trigger(self)
            for tensor in tree_leaves(output, into_objects=2):
                if not self.inputs.includes(tensor):
                    autograd.before_backward(tensor, trigger)
        return output

    def replay(self) -> None:
        device, again = get_platform().device, Replay(self)
        self.replayed_in = autograd.backward_id()
        args, kwargs = self.inputs.restore(self.name)
        rng_state = device.rng_state()
        device.set_rng_state(self.rng_state)
        try:
            with self.state.rewound(self.name), self.autocast_state():
                self._call(again, args, kwargs)
            again.hand_over()
        finally:
            device.set_rng_state(rng_state)

    def _call(self, run: FirstRun | Replay, args: Args, kwargs: Kwargs) -> object:
        # The frameworks may keep a hook for as long as the graph, which must not keep the inputs.
        saved = weakref.WeakMethod(run.saved)
        hook = autograd.swap_saved(lambda tensor: (method := saved()) and method(tensor))
        with replay.running(run), get_platform().device.repeatable_draws(), hook:
            return self.function(*args, **kwargs)


class FirstRun:
    def __init__(self, frame: Frame, outer: replay.Pass | None) -> None:
        self.frame, self.outer = frame, outer
        self.replaying = outer is not None and outer.replaying
        self._layer: KeptLayer | None = None

    def remembered(self, make: Callable[[], V]) -> V:
        value = _outside(make) if self.outer is None else self.outer.remembered(make)
        self.frame.memory.append(value)
        return value

    def saved(self, tensor: Any) -> Callable[[], Any]:
        dropped = _Dropped(self.frame)
        self.frame.dropped.append((weakref.ref(dropped), (tensor.shape, tensor.dtype)))
        if self._layer:
            self._layer.note_saved(tensor)
        return dropped

    def layer(self, module: Module, function: Method, args: Args, kwargs: Kwargs) -> Any:
        frame = self.frame
        if self._layer or not frame.selective:
            return function(*args, **kwargs)
        layer = self._layer = KeptLayer(module, (args, kwargs))
        remembered = len(frame.memory)
        frame.layers.append(None)
        try:
            output = function(*args, **kwargs)
        finally:
            self._layer = None
        if memory.is_tensor(output):
            layer.note_output(output, len(frame.memory) - remembered)
            frame.layers[-1] = layer
        return output


class Replay:
    replaying = True

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.tensors: list[tuple[Tensor, int]] = []
        self._remembered = self._layers = 0
        self._in_layer = False

    def remembered(self, make: Callable[[], V]) -> V:
        if self._remembered >= len(self.frame.memory):
            raise self._differs("drew more random values")
        self._remembered += 1
        value: V = self.frame.memory[self._remembered - 1]
        return value

    def saved(self, tensor: Any) -> Callable[[], Any]:
        self.tensors.append((tensor, memory.version(tensor)))
        return _never_needed

    def layer(self, module: Module, function: Method, args: Args, kwargs: Kwargs) -> object:
        if self._in_layer or self._layers >= len(self.frame.layers):
            return function(*args, **kwargs)
        layer = self.frame.layers[self._layers]
        self._layers += 1
        if layer and (output := layer.skip(module, (args, kwargs), self.saved)) is not None:
            self._remembered += layer.remembered
            return output
        self._in_layer = True
        try:
            return function(*args, **kwargs)
        finally:
            self._in_layer = False

    def hand_over(self) -> None:
        if len(self.tensors) != len(self.frame.dropped):
            raise self._differs(f"saved {len(self.tensors)} tensors for backward, not {len(self.frame.dropped)}")
        for (tensor, version), (reference, (shape, dtype)) in zip(self.tensors, self.frame.dropped):
            if (found := (tensor.shape, getattr(tensor, "dtype", None))) != (shape, dtype):
                raise self._differs(f"saved a {found[1]} {tuple(found[0])} tensor, not a {dtype} {tuple(shape)} one")
            if (dropped := reference()) is not None:
                # An in-place change spoils only the gradient that needs this tensor, which may never be asked for.
                dropped.spoiled = memory.version(tensor) != version
                dropped.value = memory.alias(tensor)

    def _differs(self, how: str) -> RuntimeError:
        return RuntimeError(
            f"When {self.frame.name} was recomputed it {how}. A recomputed block must run the same ops each time: "
            "look for a key-value cache (pass use_cache=False), a counter, or a random draw outside the framework."
        )


def _outside(make: Callable[[], V]) -> V:
    """A replay does not call `make`, so draws inside it must not be remembered one by one."""
    with replay.running(None):
        return make()


def _never_needed() -> object:
    raise RuntimeError("A recomputed block cannot run a backward of its own. Take that gradient outside the block.")
