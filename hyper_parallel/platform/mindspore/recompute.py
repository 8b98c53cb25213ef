"""Replays on MindSpore."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.common import replay
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory

_MEMORY = MindSporeMemory()
# These kernels keep a generator of their own, which `set_rng_state` does not reach.
_DROPOUTS = frozenset({"Dropout", "Dropout2D", "Dropout3D"})
_SAMPLERS = frozenset(
    "Bernoulli Cauchy Gamma LogNormalReverse LogUniformCandidateSampler Multinomial MultinomialWithReplacement "  # noqa: SIM905
    "NonDeterministicInts ParameterizedTruncatedNormal Poisson RandomCategorical RandomChoiceWithMask RandomGamma "
    "RandomPoisson Randperm RandpermV2 StandardLaplace StandardNormal TruncatedNormal Uniform UniformCandidateSampler "
    "UniformInt UniformReal".split()
)


class MindSporeRecompute:
    def __init__(self) -> None:
        self._drawing, self._lock = 0, threading.Lock()

    def conditions(self, module: Module) -> Callable[[], AbstractContextManager[object]]:
        amp = private.amp_strategy()
        lists = amp and (amp.get_amp_level(), amp.get_amp_dtype(), amp.get_white_list(), amp.get_black_list())
        return functools.partial(_recording, lists, getattr(module, "mixed_precision_type", None))

    def random_state(self) -> Any:
        return mindspore.get_rng_state()

    def set_random_state(self, state: Any) -> None:
        mindspore.set_rng_state(state)

    @contextlib.contextmanager
    def repeatable_draws(self) -> Iterator[None]:
        with self._lock:
            self._drawing += 1
            private.set_op_runner(_run_repeatably)
        try:
            yield
        finally:
            with self._lock:
                self._drawing -= 1
                if not self._drawing:
                    private.set_op_runner(private.run_op)

    def state_tables(self, module: Module) -> Sequence[dict[str, Tensor | None]]:
        return vars(module)[private.BUFFERS], vars(module)[private.PARAMETERS]  # BatchNorm's are frozen Parameters

    def stand_in(self, tensor: Tensor, requires_grad: bool) -> Tensor:
        alias = tensor.data
        if requires_grad:
            private.set_requires_grad(alias, True)
        return alias

    def before_backward(self, tensor: Tensor, callback: Callable[[], None]) -> None:
        if not private.is_leaf(tensor):
            tensor.register_hook(lambda grad: callback())

    def park(self, tensor: Tensor) -> _OnHost | _Parked | None:
        if private.is_leaf(tensor) or not tensor.is_contiguous() or tensor.storage_offset() or not tensor.size:
            return None
        if tensor.untyped_storage().nbytes() > tensor.nbytes + 1024:  # the allocator rounds sizes up
            return None
        return _OnHost(tensor) if _MEMORY.device_of(tensor) == "cpu" else _Parked(tensor.data)

    def uncompiled(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


@contextlib.contextmanager
def _recording(amp: Any, precision: Any) -> Iterator[None]:
    flag, enabled = private.executor.grad_flag(), private.executor.enable_grad()
    with contextlib.ExitStack() as stack:
        stack.callback(private.executor.set_grad_flag, flag)
        stack.callback(private.executor.set_enable_grad, enabled)
        private.executor.set_grad_flag(True)
        private.executor.set_enable_grad(True)
        private.new_empty_graph()
        stack.callback(private.end_empty_graph)
        if amp:
            stack.enter_context(private.AmpDecorator(*amp))
        if precision is not None:  # `Cell.to_float`
            private.executor.set_mixed_precision_type(precision)
            stack.callback(private.executor.set_mixed_precision_type, private.MixedPrecisionType.NOTSET, False)
        yield


def _run_repeatably(primitive: Any, name: str, args: Any) -> Any:
    if replay.current_pass() is not None:
        if name in _DROPOUTS:
            return _dropout(primitive, name, args)
        if name in _SAMPLERS:
            return replay.remembered(lambda: private.run_op(primitive, name, args))
        if name == "RandomShuffle":
            order = replay.remembered(
                lambda: private.run_op(primitive, name, (ops.arange(args[0].shape[0]), *args[1:]))
            )
            return ops.gather(args[0], order, 0)
    return private.run_op(primitive, name, args)


def _dropout(primitive: Any, name: str, args: Any) -> tuple[Tensor, Tensor]:
    """Lets the real op draw the mask, so that a seeded run is the same with and without recompute, and keeps it."""
    x, device = args[0], _MEMORY.device_of(args[0])

    def draw() -> Any:
        with private.no_grad():
            kept = private.run_op(primitive, name, (ops.ones(x.shape, x.dtype), *args[1:]))[0] != 0
        return np.packbits(kept.asnumpy()) if device == "cpu" else kept

    kept = replay.remembered(draw)
    if device == "cpu":
        kept = Tensor.from_numpy(np.unpackbits(kept, count=x.size).view(bool).reshape(x.shape))
    scale = 1 / primitive.keep_prob if primitive.keep_prob else 0.0
    return x * (ops.cast(kept, x.dtype) * scale), kept


class _OnHost:
    def __init__(self, tensor: Tensor) -> None:
        self.host = _MEMORY.copy(tensor)

    def prefetch(self) -> None:
        pass  # the CPU has no second stream, and nothing has to move

    def fetch(self) -> Tensor:
        return self.host


class _Parked:
    """Both copies run on one side stream, which orders them."""

    # MindSpore has no `record_stream`: the last copy's tensors are held until the main stream has waited for it.
    _in_flight: tuple[Any, Tensor, Tensor] | None = None

    def __init__(self, tensor: Tensor) -> None:
        self.host = mint.empty(tensor.shape, dtype=tensor.dtype, device="CPU", pin_memory=True)
        self.back: Tensor | None = None
        self._copy(self.host, tensor)

    def prefetch(self) -> None:
        if self.back is None:
            self.back = mint.empty(self.host.shape, dtype=self.host.dtype, device="Ascend")
            self.arrived = self._copy(self.back, self.host)

    def fetch(self) -> Tensor:
        self.prefetch()
        back, self.back = self.back, None
        assert back is not None
        mindspore.runtime.current_stream().wait_event(self.arrived)
        return back

    @classmethod
    def _copy(cls, target: Tensor, source: Tensor) -> Any:
        main, side = mindspore.runtime.current_stream(), _side_stream()
        if cls._in_flight:
            main.wait_event(cls._in_flight[0])
        side.wait_stream(main)
        with private.no_grad(), mindspore.runtime.StreamCtx(side):
            target.copy_(source, non_blocking=True)
        cls._in_flight = side.record_event(), target, source
        return cls._in_flight[0]


@functools.cache
def _side_stream() -> Any:
    return mindspore.runtime.Stream()
