"""Has a model's layers call `ops` where a trial shows that they compute the same. Those are faster, and save less."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.wrap import Method, Wrapper, WrapSlot, own_forward, wrap_forward
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.models.transformers.layers import base_of
from hyper_parallel.models.transformers.twin import running
from hyper_parallel.platform import modules, ops
from hyper_parallel.tensor_parallel.fused_loss import is_plain_linear

_OF_ANY_MODULE = {*vars(nn.Module()), "forward"}


def use_our_ops(root: nn.Module) -> None:
    trials: dict[object, Wrapper | None] = {}
    for module in root.modules():
        if "forward" in vars(module) and not _is_ours(vars(module)["forward"]):
            continue
        if (kind := _kind_of(module)) not in trials:
            trials[kind] = _tried(module)
        if kernel := _as_product(module) or trials[kind]:
            wrap_forward(module, partial(_on_one_tensor, kernel), WrapSlot.KERNEL)


def _is_ours(forward: object) -> bool:
    return type(forward).__module__.startswith("hyper_parallel.")


def _kind_of(module: nn.Module) -> object:
    shapes = [_whole_shape(weight) for weight in module.parameters(recurse=False)]
    return type(module), *shapes, *(names := _linear_layers(module)), _settings(module, names)


def _linear_layers(module: nn.Module) -> list[str]:
    return [name for name, child in module.named_children() if isinstance(base_of(child), nn.Linear)]


def _settings(module: nn.Module, but: Collection[str] = ()) -> tuple[object, ...]:
    """What its forward and those of its other children may depend on, weights aside."""
    own = [
        (name, value if isinstance(value, int | float | str | None) else id(value))
        for name, value in vars(module).items()
        if name not in _OF_ANY_MODULE and not name.startswith("_hyper_parallel")
    ]
    others = [(type(child), _settings(child)) for name, child in module.named_children() if name not in but]
    return *own, *module._buffers, *others


def _tried(module: nn.Module) -> Wrapper | None:
    if next(module.buffers(), None) is not None:  # their values may change
        return None
    first, second = (_as_norm(module, trains) or _as_feed_forward(module, trains) for trains in (True, False))
    return first if first and second and first.args == second.args else None


def _whole_shape(weight: Any) -> tuple[int, ...]:
    return tuple(layout.shape if (layout := layout_of(weight)) else weight.shape)


def _on_one_tensor(kernel: Wrapper, module: nn.Module, call: Method, /, *args: Any, **kwargs: Any) -> object:
    """That is how it was tried."""
    return kernel(module, call, *args) if len(args) == 1 and not kwargs else call(*args, **kwargs)


def _as_product(module: nn.Module) -> Wrapper | None:
    if isinstance(module, nn.Linear) and is_plain_linear(module):
        return lambda layer, call, value: ops.linear(value, layer.weight, layer.bias)
    facts = modules.facts(module)
    is_table = (
        facts and facts.kind == "embedding" and not facts.obstacle and own_forward(module) is nn.Embedding.forward
    )
    return _embedding if is_table else None


def _embedding(layer: Any, call: Method, ids: Any) -> object:
    if layer.sparse or not ids.is_cpu:
        return call(ids)
    rows: Any = ops.embedding(ids, layer.weight)
    return rows if layer.padding_idx is None else rows.detach().where((ids == layer.padding_idx)[..., None], rows)


def _as_norm(module: nn.Module, trains: bool) -> partial[object] | None:
    weights = dict(module.named_parameters())
    if list(weights) != ["weight"] or len(shape := _whole_shape(weights["weight"])) != 1 or any(module.children()):
        return None
    with _trying():
        # Rows of many sizes, since eps shows only in the small ones.
        weight, value = torch.randn(shape), torch.randn(2, 8, *shape) * torch.logspace(-6, 4, 8)[:, None]
        found = _run(module, trains, value, weight=weight)
        for name, eps in vars(module).items():
            if type(eps) is float and _is_same(found, nn.functional.rms_norm(value, shape, weight, eps)):
                return partial(_norm, name)
    return None


def _norm(eps_name: str, module: Any, call: Method, value: Any) -> object:
    weight = module.weight
    if (
        value.dtype is not weight.dtype
        or value.shape[-1:] != weight.shape
        or torch.is_autocast_enabled(value.device.type)
    ):
        return call(value)
    return ops.rms_norm(value, weight, getattr(module, eps_name))


def _as_feed_forward(module: nn.Module, trains: bool) -> partial[object] | None:
    names = _linear_layers(module)
    own = sum(1 for _ in module.parameters()) - sum(1 for name in names for _ in getattr(module, name).parameters())
    if len(names) != 3 or own:
        return None
    calls: list[tuple[str, Tensor, Tensor]] = []

    def layer(name: str, given: Tensor) -> Tensor:
        calls.append((name, given, torch.randn(given.shape) * torch.logspace(-2, 4, given.shape[-1])))
        return calls[-1][2].clone()

    with _trying():
        value = torch.randn(2, 32, 64)
        found = _run(module, trains, value, **{name: partial(layer, name) for name in names})
        (first, *one), (second, *other), (last, inner, output) = calls
        if len({first, second, last}) == 3 and all(map(torch.equal, (one[0], other[0], found), (value, value, output))):
            for is_gate_first, (gate, up) in (True, (one[1], other[1])), (False, (other[1], one[1])):
                if _is_same(inner, nn.functional.silu(gate) * up):
                    return partial(_feed_forward, (first, second, last), is_gate_first, _settings(module, names))
    return None


def _feed_forward(
    names: tuple[str, ...], is_gate_first: bool, settings: object, module: Any, call: Method, value: Any
) -> object:
    is_hooked = any(modules.has_hooks(child) for name, child in module.named_children() if name not in names)
    if is_hooked or _settings(module, names) != settings:  # a rate of dropout may have been raised since
        return call(value)
    first, second, last = (getattr(module, name) for name in names)
    return last(ops.swiglu(*(first(value), second(value))[:: 1 if is_gate_first else -1]))


@contextlib.contextmanager
def _trying() -> Iterator[None]:
    """A module that fails on these inputs does something else."""
    with contextlib.suppress(Exception), running(), torch.no_grad(), torch.device("cpu"):
        yield


def _run(module: nn.Module, trains: bool, value: Tensor, **members: object) -> Any:
    """None if it leaves something behind, such as an activation for a loss."""
    small = _copied(module, trains, members)
    before = _settings(small)
    found = own_forward(module)(small, value.clone())
    return found if _settings(small) == before else None


def _copied(module: nn.Module, trains: bool, members: Mapping[str, object]) -> nn.Module:
    children = {name: _copied(child, trains, {}) for name, child in module.named_children() if name not in members}
    small = copy.copy(module)
    vars(small).update(members, training=trains, _modules=children)
    return small


def _is_same(found: Tensor, expected: Tensor) -> bool:
    return (
        found.shape == expected.shape and found.dtype is expected.dtype and torch.allclose(found, expected, 1e-5, 1e-9)
    )
