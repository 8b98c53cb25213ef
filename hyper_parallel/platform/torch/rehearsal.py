"""Steps a twin of an optimizer on other parameters. Its constructor's arguments are gone, so the twin is a copy.

So is all that its code can reach by a name, a closure or an attribute: its steps must change nothing real.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import random
import types
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hyper_parallel.platform.torch import private
from hyper_parallel.platform.torch.shards import Shard
from hyper_parallel.transport.arrays import Array

_TWIN = "_hyper_parallel_twin"


def is_twin(optimizer: Optimizer) -> bool:
    return _TWIN in vars(optimizer)


def rehearse(
    optimizer: Optimizer,
    has_closure: bool,
    weights: Sequence[Array],
    steps: Sequence[Sequence[Array | None]],
    seed: int,
) -> list[Array]:
    """On the CPU if it can. State that the optimizer has made is left out, unless it cannot make it again."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    ways = [(device, keeps) for device in dict.fromkeys(("cpu", parameters[0].device.type)) for keeps in (False, True)]
    for device, keeps_state in ways:
        probes = [nn.Parameter(torch.tensor(values, device=device)) for values in weights]
        with contextlib.suppress(*[Exception] * ((device, keeps_state) != ways[-1])), _seeded(seed):
            with private.disable_subclasses():
                twin = _Copier(parameters, probes, keeps_state).copy(optimizer)
            for grads in steps:
                _step(twin, probes, grads, has_closure)
            break
    return [probe.detach().cpu().numpy() for probe in probes]


def _step(twin: Any, probes: Sequence[Tensor], grads: Sequence[Array | None], has_closure: bool) -> None:
    def closure() -> Tensor:
        for probe, values in zip(probes, grads):
            if values is not None:
                probe.grad = grad = torch.tensor(values, device=probe.device) + probe.detach()
                if not type(twin).__module__.startswith("torch.optim."):
                    Shard.layouts.mark_probe(grad)
        return torch.ones(())

    closure()
    twin.step(*[closure] * has_closure)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _OutOfReach:
    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError("its step uses a module")

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        self.__getattr__("forward")


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


class _Copier:
    """A deep copy, with the probes for the parameters, and their shapes for what has a parameter's."""

    def __init__(self, parameters: Sequence[Tensor], probes: Sequence[Tensor], keeps_state: bool) -> None:
        self._copies: dict[int, Any] = dict(zip(map(id, parameters), probes))
        self._by_shape = {parameter.shape: probe for parameter, probe in zip(parameters, probes) if parameter.ndim}
        self._kept: list[object] = []  # so that no id comes twice
        self._keeps_state, self._device = keeps_state, probes[0].device

    def copy(self, value: Any, like: Tensor | None = None) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        self._kept.append(value)
        if isinstance(value, Tensor):
            if (like := like if like is not None and value.ndim else self._by_shape.get(value.shape)) is None:
                return value.detach().to(self._device if value.ndim or not value.is_cpu else "cpu", copy=True)
            return torch.full_like(like, value.detach().flatten()[0].abs().item(), requires_grad=False)
        if isinstance(value, Optimizer):
            return self._optimizer(value)
        if isinstance(value, dict):
            made = self._copies[id(value)] = copy.copy(value)
            made.clear()
            made.update({self.copy(k): self.copy(v, self._copies.get(id(k), like)) for k, v in value.items()})
            return made
        if type(value) in (list, tuple, set):
            return self._copies.setdefault(id(value), type(value)(self.copy(item, like) for item in value))
        if isinstance(value, types.MethodType):
            return types.MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, functools.partial):
            return functools.partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if isinstance(value, nn.Module):
            return _OutOfReach()
        if isinstance(value, (type, types.ModuleType, logging.Logger)):
            return value
        if isinstance(getattr(value, "optimizer", None), Optimizer):  # a scheduler
            made = self._copies[id(value)] = copy.copy(value)
            vars(made).update(self.copy(vars(value)))
            return made
        with contextlib.suppress(Exception):  # such as a process group
            return copy.deepcopy(value, self._copies)
        return value

    def _function(self, function: Any) -> Any:
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        is_torchs = function.__globals__.get("__name__", "").startswith(("torch.", "hyper_parallel.", "numpy."))
        names = function.__globals__ if is_torchs else dict(function.__globals__)
        made = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
        self._copies[id(function)], made.__kwdefaults__ = made, function.__kwdefaults__
        for name in () if is_torchs else names.keys() & _names(function.__code__):
            names[name] = self.copy(names[name])
        for cell, own in zip(cells, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it is empty
                cell.cell_contents = self.copy(own.cell_contents)
        return made

    def _class(self, kind: Any) -> Any:
        own = [base for base in reversed(kind.__mro__) if not base.__module__.startswith(("torch.", "builtins", "abc"))]
        members = {name: member for base in own for name, member in vars(base).items() if not name.startswith("__")}
        methods = {name: member for name, member in members.items() if isinstance(member, types.FunctionType)}
        # Past the hooks, which are for the real one.
        methods["step"] = kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step
        return type(kind.__name__, (kind,), {"__module__": kind.__module__, **self.copy(methods)})

    def _optimizer(self, optimizer: Optimizer) -> Optimizer:
        twin = self._copies[id(optimizer)] = object.__new__(type(optimizer))
        if not self._keeps_state:
            self._copies.setdefault(id(optimizer.state), defaultdict(dict))
        # A scheduler sets a `step` on the object, which steps the original.
        own = {name: value for name, value in vars(optimizer).items() if name != "step"}
        vars(twin).update({name: {} if name.endswith("_hooks") else self.copy(v) for name, v in own.items()})
        vars(twin)[_TWIN], twin.__class__ = True, self._class(type(optimizer))
        for group in twin.param_groups:
            if group.get("lr") is not None and not group["lr"]:  # as at the start of a warm-up
                group["lr"] = group["lr"] + 1e-3
        return twin
