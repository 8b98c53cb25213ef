"""Tries each MindSpore optimizer that is built on shards, by building it again on small parameters."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import mindspore
from mindspore import Parameter, Tensor, nn

from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.shards import Shard, unguarded
from hyper_parallel.transport.arrays import Array

_ARGUMENTS = "_hyper_parallel_arguments"
_RATE = 0.01  # of a twin, since a warm-up starts at 0, and a schedule may end early or keep state
_BASES: tuple[Any, ...] = nn.Optimizer, private.ExperimentalOptimizer
# They take the norm of each weight, in kernels that the CPU lacks.
_UNTRIED = tuple(getattr(nn, name) for name in ("Lamb", "LARS") if hasattr(nn, name))


class _Building(threading.local):
    probes: dict[int, Parameter | None] | None = None  # by the id of each parameter; None for one that is left out


_building = _Building()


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
        if _building.probes:
            native(self, **_for_twin(inspect.signature(native).bind(self, *args, **kwargs).arguments))
            return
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
    optimizer: object,
    parameters: list[Parameter],
    weights: Sequence[Array],
    steps: Sequence[Sequence[Array | None]],
    seed: int,
) -> list[Array]:
    """The twin has only the parameters that get gradients, which spares the compiler."""
    probes = [None if g is None else Parameter(Tensor(w), p.name) for p, w, g in zip(parameters, weights, steps[0])]
    _building.probes, state = dict(zip(map(id, parameters), probes)), mindspore.get_rng_state()
    try:
        twin = _twin_of(optimizer)
        _building.probes = None
        kept = [value for name, value in vars(twin).items() if name not in (_ARGUMENTS, "init_params")]
        if any(isinstance(held, Shard) for held in (*twin.get_parameters(), *tree_leaves(kept))):
            raise RuntimeError("it holds the model itself")
        order = {id(probe): index for index, probe in enumerate(probes)}
        mindspore.manual_seed(seed)
        with private.no_grad():
            for grads in steps:
                twin(tuple(Tensor(grads[order[id(probe)]]) for probe in twin.parameters))
    finally:
        _building.probes = None
        mindspore.set_rng_state(state)
    return [values if probe is None else probe.asnumpy().copy() for probe, values in zip(probes, weights)]


def _twin_of(value: Any) -> Any:
    probes = _building.probes or {}
    if isinstance(value, _BASES):
        (args, kwargs), rate = vars(value)[_ARGUMENTS], vars(value).get("init_learning_rate")
        rates = {id(rate): _RATE} if isinstance(rate, Iterator) else {}
        args = [rates.get(id(arg)) or _twin_of(arg) for arg in args]
        kwargs = {name: rates.get(id(arg)) or _twin_of(arg) for name, arg in kwargs.items()}
        return type(value)(*args, **kwargs)
    if isinstance(value, dict):
        return {key: _twin_of(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        kept = [_twin_of(item) for item in value if probes.get(id(item), True) is not None]
        kept = [item for item in kept if not (isinstance(item, dict) and not item.get("params", True))]
        return tuple(kept) if isinstance(value, tuple) else kept
    if isinstance(value, Iterator):  # it is used up
        return [probe for probe in probes.values() if probe is not None]
    if isinstance(value, nn.Cell) and not any(isinstance(held, Shard) for held in value.get_parameters()):
        return copy.deepcopy(value)
    return probes.get(id(value), value)


def _for_twin(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a base class. A subclass may have taken the parameters from a Cell."""
    key = "parameters" if "parameters" in arguments else "params"
    given = _twin_of(list(arguments[key]))
    groups = [{k: v for k, v in group.items() if k != "lr"} if isinstance(group, dict) else group for group in given]
    rate = {"defaults": {**arguments["defaults"], "lr": _RATE}} if "defaults" in arguments else {"learning_rate": _RATE}
    return {name: value for name, value in arguments.items() if name != "self"} | {key: groups} | rate
