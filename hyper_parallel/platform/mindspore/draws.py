"""Makes MindSpore's older random ops repeat in a replay, and follow its default generator."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.common import replay
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.transport.arrays import DTYPES

_MEMORY = MindSporeMemory()
# These kernels keep a generator of their own, which `set_rng_state` does not reach.
_DROPOUTS = frozenset({"Dropout", "Dropout2D", "Dropout3D"})
_SAMPLERS = frozenset(
    "Bernoulli Cauchy Gamma LogNormalReverse LogUniformCandidateSampler Multinomial MultinomialWithReplacement "  # noqa: SIM905
    "NonDeterministicInts ParameterizedTruncatedNormal Poisson RandomCategorical RandomChoiceWithMask RandomGamma "
    "RandomPoisson Randperm RandpermV2 StandardLaplace StandardNormal TruncatedNormal Uniform UniformCandidateSampler "
    "UniformInt UniformReal".split()
)
_SEED_ARGUMENTS = {"RandomCategorical": 2, "MultinomialWithReplacement": 1}  # the others have attributes


class _Open:
    """How many repeatable contexts, and the thread of each seeded one."""

    lock, repeatable, seeded = threading.Lock(), 0, list[int]()


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    with _Open.lock:
        _Open.repeatable += 1
        private.set_op_runner(_run)
    try:
        yield
    finally:
        with _Open.lock:
            _Open.repeatable -= 1
            if not _Open.repeatable:
                private.set_op_runner(private.run_op)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    counters, thread = dict(private.OP_SEEDS), threading.get_ident()
    mindspore.manual_seed(seed)
    _Open.seeded.append(thread)
    try:
        with repeatable():
            yield
    finally:
        _Open.seeded.remove(thread)
        private.OP_SEEDS.clear()
        private.OP_SEEDS.update(counters)


def _run(primitive: Any, name: str, args: Any) -> Any:
    # Backward may have a thread of its own. So does a data loader, whose draws must not move the generator.
    is_seeded = _Open.seeded and (threading.get_ident() in _Open.seeded or private.backward_id() >= 0)
    if is_seeded and name in _DROPOUTS:
        return _dropout(primitive, args[0], functools.partial(_kept_by_seed, primitive, args[0], _next_generator()))
    if is_seeded and (name in _SAMPLERS or name == "RandomShuffle"):
        primitive, args = _reseeded(primitive, args, int(_next_generator().integers(1, 1 << 31)))
    if replay.current_pass() is not None:
        if name in _DROPOUTS:
            return _dropout(primitive, args[0], functools.partial(_kept_by_op, primitive, name, args))
        if name in _SAMPLERS:
            return replay.remembered(lambda: private.run_op(primitive, name, args))
        if name == "RandomShuffle":
            order = replay.remembered(
                lambda: private.run_op(primitive, name, (ops.arange(args[0].shape[0]), *args[1:]))
            )
            return ops.gather(args[0], order, 0)
    return private.run_op(primitive, name, args)


def _next_generator() -> np.random.Generator:
    """From the default generator's state, which it moves on. That is all that MindSpore's own recompute restores."""
    generator = np.random.default_rng(_MEMORY.to_numpy(mindspore.get_rng_state()).tolist())
    mindspore.manual_seed(int(generator.integers(1 << 62)))
    return generator


def _reseeded(primitive: Any, args: Any, seed: int) -> tuple[Any, Any]:
    primitive = copy.deepcopy(primitive)
    for key in {"seed", "seed2"} & primitive.attrs.keys():
        primitive.add_prim_attr(key, seed)
    primitive.add_prim_attr("random_cache", False)  # a kernel that is kept takes no new seed
    if (at := _SEED_ARGUMENTS.get(primitive.name)) is not None:
        args = *args[:at], Tensor(seed, args[at].dtype) if isinstance(args[at], Tensor) else seed, *args[at + 1 :]
    return primitive, args


def _kept_by_seed(primitive: Any, x: Tensor, generator: np.random.Generator) -> Any:
    """The real op would need a new kernel for each seed, which is slow."""
    shape = x.shape if primitive.name == "Dropout" else (*x.shape[:2], *[1] * (x.ndim - 2))  # or whole channels
    if _MEMORY.device_of(x) == "cpu":
        return np.broadcast_to(generator.random(shape, np.float32) < primitive.keep_prob, x.shape)
    return ops.broadcast_to(mint.rand(*shape, dtype=mindspore.float32) < primitive.keep_prob, x.shape)


def _kept_by_op(primitive: Any, name: str, args: Any) -> Any:
    """Lets the real op draw the mask, so that a seeded run is the same with and without recompute."""
    with private.no_grad():
        kept = private.run_op(primitive, name, (ops.ones(args[0].shape, dtype=args[0].dtype), *args[1:]))[0] != 0
    return kept.asnumpy() if _MEMORY.device_of(args[0]) == "cpu" else kept


def _dropout(primitive: Any, x: Tensor, draw: Callable[[], Any]) -> tuple[Tensor, Tensor]:
    """Keeps the mask for a replay. On the CPU, `draw` gives it as an array."""
    scale = 1 / primitive.keep_prob if primitive.keep_prob else 0.0
    if _MEMORY.device_of(x) != "cpu":
        mask = replay.remembered(draw)
        return x * (mask.to(x.dtype) * scale), mask
    kept = np.unpackbits(replay.remembered(lambda: np.packbits(draw())), count=x.size).view(bool).reshape(x.shape)
    factors = np.asarray(kept * scale, DTYPES[_MEMORY.dtype_name(x)])  # MindSpore's cast is slow, and leaks
    return x * _MEMORY.host_tensor(factors), _MEMORY.host_tensor(kept)
