"""`train.compile`: the model's own code in each layer runs compiled, and what we have put around its modules does not.

A compiler cannot trace a collective or a packed row's documents. Left to meet them, it would compile each function on
the way there, again for each module. So a module that has any is hidden from its caller's graph, and enters the
compiler anew at its own forward. Weights are inputs of the graphs, so alike layers share them.
"""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Sequence

from hyper_parallel.core.wrap import Method, WrapSlot, own_forward, wrap_forward, wrappers_of
from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.expert_parallel import MixtureOfExperts
from hyper_parallel.models.spec import ModelSpec
from hyper_parallel.nn import AttentionCore
from hyper_parallel.platform import Module, autograd, get_platform, modules
from hyper_parallel.tensor_parallel.layers import facts_of
from hyper_parallel.tensor_parallel.regions import is_on_trial
from hyper_parallel.trainer.config import TrainConfig


def compile_layers(parts: Sequence[Module], train: TrainConfig, spec: ModelSpec) -> None:
    for layer in {id(layer): layer for part in parts for layer in [*spec._layers(part)] or [part]}.values():
        _enter_at(layer, train.compile_backend)
        _hide_within(layer, train.compile_backend)


def _hide_within(parent: Module, backend: str) -> None:
    for _, module in modules.children(parent):
        # The shapes within these depend on the data.
        is_opaque = isinstance(module, AttentionCore | MixtureOfExperts) or "num_experts" in vars(module)
        if is_opaque or any(wrappers_of(module, slot) for slot in WrapSlot):
            kind: type = type(module)
            object.__setattr__(module, "__class__", _hidden(kind))
            if not (is_opaque or facts_of(module)):  # a lone product has nothing to be fused with
                _enter_at(module, backend)
        if not is_opaque:
            _hide_within(module, backend)


@functools.cache
def _hidden(kind: type) -> type:
    members = {"__call__": autograd.uncompilable(kind.__call__), "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


def _enter_at(module: Module, backend: str) -> None:
    with as_usage_error("train.compile_backend: "):
        compiled = _compiled(own_forward(module), backend)
    if compiled is None:
        raise UsageError(f"{get_platform().name} cannot compile sharded layers. Set train.compile to false.")
    if isinstance(vars(module).get("forward"), types.MethodType):  # that of its class would run in its place
        warnings.warn(
            f"A {type(module).__name__} has a forward set on the object, so train.compile leaves it as it is. Put that "
            "forward in a subclass.",
            stacklevel=1,
        )
        return
    wrap_forward(module, functools.partial(_in_training, compiled), WrapSlot.KERNEL)


@functools.cache
def _compiled(forward: Method, backend: str) -> Method | None:
    return autograd.compiled(forward, backend)


def _in_training(compiled: Method, module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
    """An evaluation or a trial would need graphs of its own."""
    if autograd.is_recording() and not is_on_trial():
        return compiled(module, *args, **kwargs)
    return call(*args, **kwargs)
