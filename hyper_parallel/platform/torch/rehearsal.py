"""Steps a twin of an optimizer on other parameters. Its constructor's arguments are gone, so the twin is a copy."""

from __future__ import annotations

import contextlib
import copy
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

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
    optimizer: Optimizer, has_closure: bool, weights: Sequence[Array], steps: Sequence[Sequence[Array | None]]
) -> list[Array]:
    """On the CPU if it can. State that the optimizer has made is left out, unless it cannot make it again."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    ways = [(device, keeps) for device in dict.fromkeys(("cpu", parameters[0].device.type)) for keeps in (False, True)]
    for device, keeps_state in ways:
        probes = [nn.Parameter(torch.tensor(values, device=device)) for values in weights]
        with contextlib.suppress(*[Exception] * ((device, keeps_state) != ways[-1])), _repeatable():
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
    step = type(twin).step
    # Past the hooks, which are for the real one.
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(twin, *[closure] * has_closure)


@contextlib.contextmanager
def _repeatable() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _Copier:
    """A deep copy, with the probes for the parameters, and their shapes for what has a parameter's."""

    def __init__(self, parameters: Sequence[Tensor], probes: Sequence[Tensor], keeps_state: bool) -> None:
        self._copies: dict[int, Any] = dict(zip(map(id, parameters), probes))
        self._by_shape = {parameter.shape: probe for parameter, probe in zip(parameters, probes) if parameter.ndim}
        self._keeps_state, self._device = keeps_state, probes[0].device

    def copy(self, value: Any, like: Tensor | None = None) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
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
        with contextlib.suppress(Exception):  # such as a process group
            return value if callable(value) else copy.deepcopy(value)
        return value

    def _optimizer(self, optimizer: Optimizer) -> Optimizer:
        twin = self._copies[id(optimizer)] = object.__new__(type(optimizer))
        if not self._keeps_state:
            self._copies.setdefault(id(optimizer.state), defaultdict(dict))
        # A scheduler sets a `step` on the object, which steps the original.
        own = {name: value for name, value in vars(optimizer).items() if name != "step"}
        vars(twin).update({name: {} if name.endswith("_hooks") else self.copy(v) for name, v in own.items()})
        vars(twin)[_TWIN] = True
        for group in twin.param_groups:
            if group.get("lr") is not None and not group["lr"]:  # as at the start of a warm-up
                group["lr"] = group["lr"] + 1e-3
        return twin
