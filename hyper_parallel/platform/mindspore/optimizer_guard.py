"""Tries each MindSpore optimizer that is built on shards, by building it again on small parameters."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, nn

from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.shards import Shard, unguarded
from hyper_parallel.transport.arrays import Array

_ARGUMENTS = "_hyper_parallel_arguments"
_BASES: tuple[Any, ...] = nn.Optimizer, private.ExperimentalOptimizer
# They take the norm of each weight, in kernels that the CPU lacks.
_UNTRIED = tuple(getattr(nn, name) for name in ("Lamb", "LARS") if hasattr(nn, name))


def install() -> None:
    for base in _BASES:
        base.__new__, base.__init__, base.__call__ = staticmethod(_new), _checking(base.__init__), _call


def _new(cls: Any, *args: object, **kwargs: object) -> object:
    optimizer = nn.Cell.__new__(cls)
    vars(optimizer)[_ARGUMENTS] = _Arguments((args, kwargs))
    return optimizer


class _Arguments(list[Any]):
    """They may hold a generator, so a copy of the optimizer goes without them."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return list, ()


def _checking(native: Any) -> Any:
    @functools.wraps(native)
    def init(self: Any, /, *args: object, **kwargs: object) -> None:
        native(self, *args, **kwargs)
        given, named = vars(self).get(_ARGUMENTS) or ((), {})
        inner = next((arg for arg in (*given, *named.values()) if isinstance(arg, _BASES)), self)
        parameters = list(inner.parameters)
        if any(isinstance(parameter, Shard) for parameter in parameters):
            rehearse = None if isinstance(self, _UNTRIED) else functools.partial(_rehearse, self, parameters)
            Shard.layouts.check_optimizer(type(self).__name__, _key(self), [parameters], rehearse)

    return init


def _call(self: Any, /, *args: object, **kwargs: object) -> object:
    # With gradient sync off it gets zeros, on which a plain SGD may step.
    Shard.layouts.before_step(lambda: self.parameters, False)
    with unguarded:
        return nn.Cell.__call__(self, *args, **kwargs)


def _key(value: object) -> object:
    """The class and the options that may change what kind of update it is."""
    if isinstance(value, _BASES):
        return type(value), _key(vars(value).get(_ARGUMENTS))
    if isinstance(value, (list, tuple, dict)):
        return tuple(dict.fromkeys(map(_key, value.items() if isinstance(value, dict) else value)))
    return value if isinstance(value, (bool, int, str)) else value != 0 if isinstance(value, float) else type(value)


def _rehearse(
    optimizer: object, parameters: list[Parameter], weights: Sequence[Array], steps: Sequence[Sequence[Array | None]]
) -> list[Array]:
    probes = {id(p): Parameter(Tensor(values), p.name) for p, values in zip(parameters, weights)}

    def twin_of(value: Any) -> Any:
        if isinstance(value, _BASES):
            args, kwargs = twin_of(vars(value)[_ARGUMENTS])
            return type(value)(*args, **kwargs)
        if isinstance(value, dict):
            return {key: twin_of(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return (tuple if isinstance(value, tuple) else list)(map(twin_of, value))
        return list(probes.values()) if isinstance(value, Iterator) else probes.get(id(value), value)

    twin, state = twin_of(optimizer), mindspore.get_rng_state()
    try:
        with private.no_grad():
            for grads in steps:
                twin(tuple(Tensor(np.zeros_like(w) if grad is None else grad) for w, grad in zip(weights, grads)))
    finally:
        mindspore.set_rng_state(state)
    return [probe.asnumpy().copy() for probe in probes.values()]
