"""A head and its cross-entropy in one step, on the labelled tokens only and without whole logits."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hyper_parallel.core.guards import styles_of
from hyper_parallel.core.params import OWNERS, owner_of
from hyper_parallel.core.wrap import computes_as, forward_name
from hyper_parallel.dtensor.layout import Split, layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh, as_mesh
from hyper_parallel.dtensor.placements import Shard
from hyper_parallel.platform import Module, Tensor, autograd, memory, modules, ops
from hyper_parallel.platform.common.collectives import Ranges
from hyper_parallel.tensor_parallel.edges import REPLICATE, Placed, placed, whole_for_split_use
from hyper_parallel.tensor_parallel.head_terms import HeadTerms, Late, Shaping, tiles_of
from hyper_parallel.tensor_parallel.layers import facts_of
from hyper_parallel.tensor_parallel.regions import SplitLinear
from hyper_parallel.tensor_parallel.vocabulary import (
    as_int64,
    check_labels_later,
    check_reduction,
    checked_start,
    joined_losses,
    reduced,
)
from hyper_parallel.transport.arrays import Array

_FUSING = "_hyper_parallel_fusing"
_INPUT = "the input of the head"


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor | Array,
    bias: Tensor | None = None,
    *,
    device_mesh: DeviceMesh | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """The float32 cross-entropy of `linear(hidden, weight, bias)`, whose logits exist only a tile at a time.

    Args:
        hidden: [..., features].
        weight: [vocabulary, features]. Under `fully_shard`, call this inside the forward that has gathered it.
        labels: [...], not shifted here. Given on the host, as a CPU tensor or an array, ignored tokens are left out of
            the products. On an accelerator they are computed and masked, since counting them would make the host wait.
        device_mesh: The 1-D mesh whose ranks each hold a run of the rows of `weight` and `bias`. All of them pass the
            same `hidden` and `labels`, and get the same loss and the whole gradient of `hidden`.
        reduction: "mean" over the labels that count, "sum" or "none".
        logit_scale: Multiplies the logits.
        soft_cap: Then they become `soft_cap * tanh(logits / soft_cap)`.
        vocab_size: If given, it is checked against the rows of all ranks.
    """
    check_reduction(reduction)
    _check_operands(hidden, weight, bias)
    shaping = _checked_shaping(logit_scale, soft_cap)
    mesh, runs = _split_of(weight, None if device_mesh is None else as_mesh(device_mesh))
    if mesh is not None:
        hidden = whole_for_split_use(placed(hidden, REPLICATE, mesh, _INPUT), mesh.get_group(), _INPUT)
    head = HeadInputs(hidden, weight, bias, mesh, runs, vocab_size, shaping)
    return head.loss(labels, ignore_index, reduction)


@dataclass(frozen=True)
class HeadInputs:
    """Stands for logits that were not computed. With a mesh, backward already sums the gradients of `hidden`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    mesh: DeviceMesh | None = None
    runs: Ranges = ()  # each rank's rows, if they are known
    vocab_size: int | None = None
    shaping: Shaping = field(default_factory=Shaping)

    def loss(self, labels: Tensor | Array, ignore_index: int = -100, reduction: str = "sum") -> Tensor:
        shape, device = tuple(self.hidden.shape[:-1]), memory.device_of(self.hidden)
        count, (targets, chosen) = math.prod(shape), _labelled(labels, shape, ignore_index, device)
        start = self._checked_start(targets, ignore_index)
        rows = self.hidden.reshape((count, self.hidden.shape[-1]))
        if not count:
            rows = ops.pad(rows, 0, 0, 1)
        elif chosen is not None:
            rows = ops.index_select(rows, 0, chosen)
        weights = [self.weight] if self.bias is None else [self.weight, self.bias]
        is_narrow = memory.dtype_name(rows) != "float64" and len(tiles_of(rows, self.weight)) == 1
        if is_narrow and self.mesh is None and reduction == "sum":
            return ops.cross_entropy(self.shaping(ops.linear(rows, *weights)), targets, ignore_index)
        if device == "cpu":
            (weights[0],) = autograd.untraced(autograd.apply, Late(), [self.weight])
        node = HeadTerms((targets - start).reshape((-1, 1)), self.shaping, autograd.is_recording())
        (terms,) = autograd.untraced(autograd.apply, node, [rows, *weights])
        group = None if self.mesh is None else self.mesh.get_group()
        losses = joined_losses(terms, group, may_be_copies=not (self.runs or self.vocab_size))
        result = reduced(losses.reshape(targets.shape), targets, ignore_index, reduction)
        if reduction != "none":
            return result
        if not count:
            return ops.narrow(result, 0, 0, 0).reshape(shape)
        if chosen is not None:
            zeros = memory.zeros((count, 1), memory.dtype_name(result), device)
            result = ops.index_add(zeros, chosen, result.reshape((-1, 1)))
        return result.reshape(shape)

    def _checked_start(self, labels: Tensor, ignored: int) -> Tensor | int:
        if self.mesh is not None:
            part = Placed(memory.alias(self.weight), Shard(0), self.runs)
            return checked_start(part, self.mesh.get_group(), labels, self.vocab_size, ignored)
        if self.vocab_size not in (None, size := memory.shape_of(self.weight)[0]):
            raise ValueError(
                f"The weight has {size} rows, and vocab_size is {self.vocab_size}. If they are this rank's part, pass "
                "the device_mesh that splits them."
            )
        check_labels_later(labels, size, ignored)
        return 0


def _labelled(labels: Any, shape: tuple[int, ...], ignored: int, device: str) -> tuple[Tensor, Tensor | None]:
    """Flat labels on the device, and their places if some were left out. One stays, so that backward reaches all."""
    if not (memory.is_tensor(labels) or isinstance(labels, np.ndarray)):
        raise TypeError(f"labels must be a tensor or a numpy array, not a {type(labels).__name__}.")
    if tuple(labels.shape) != shape:
        raise ValueError(f"The hidden states need labels of shape {shape}, not {tuple(labels.shape)}.")
    if memory.is_tensor(labels) and memory.device_of(labels) != "cpu" and all(shape):
        return as_int64(labels, device, "The labels").reshape((-1,)), None
    numbers = np.ravel(labels if isinstance(labels, np.ndarray) else autograd.untraced(memory.to_numpy, labels))
    if numbers.dtype.kind not in "iu":
        raise TypeError(f"The labels must be integers, not {numbers.dtype}.")
    numbers = numbers.astype(np.int64) if numbers.size else np.array([ignored], np.int64)
    chosen = np.flatnonzero(numbers != ignored)
    chosen = chosen if chosen.size else np.zeros(1, np.int64)
    places = None if chosen.size == numbers.size else memory.from_numpy(chosen, device)
    return memory.from_numpy(numbers[chosen], device), places


def _check_operands(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    for name, value in ("hidden", hidden), ("weight", weight), *([] if bias is None else [("bias", bias)]):
        if not memory.is_tensor(value):
            raise TypeError(f"{name} must be a tensor of the framework's, not a {type(value).__name__}.")
        if owner_of(value) is not None:
            raise RuntimeError(
                f"linear_cross_entropy got this rank's shard of its {name}. Call it inside the forward of a module "
                "that fully_shard has given that parameter, or name the method to register_fsdp_forward_method."
            )
    shape = memory.shape_of(weight)
    if len(shape) != 2 or not all(shape) or tuple(hidden.shape[-1:]) != shape[1:]:
        raise ValueError(
            f"Hidden states of shape {tuple(hidden.shape)} need a weight of shape [vocabulary, their last dim], not "
            f"{shape}. The arguments are hidden, weight, labels."
        )
    if bias is not None and memory.shape_of(bias) != shape[:1]:
        raise ValueError(f"A weight of shape {shape} needs a bias of shape {shape[:1]}, not {memory.shape_of(bias)}.")


def _checked_shaping(scale: float, cap: float | None) -> Shaping:
    if memory.is_tensor(scale) or memory.is_tensor(cap):
        raise TypeError(
            "logit_scale and soft_cap must be numbers, since a tensor there would get no gradient. To learn a scale, "
            "multiply hidden and the bias by it."
        )
    if not math.isfinite(scale) or not (cap is None or 0 < cap < math.inf):
        raise ValueError(f"logit_scale must be finite and soft_cap positive or None, not {scale} and {cap}.")
    return Shaping(float(scale), None if cap is None else float(cap))


def _splits(weight: Tensor) -> tuple[Split, ...]:
    """A weight that `fully_shard` has gathered is still cut as its shard was before."""
    owners: list[Any] = list(OWNERS)
    for owner in owners:
        for whole, shard in zip(owner.shown, owner.shards) if owner.shown else ():
            if whole is weight and (layout := layout_of(shard)):
                return layout.splits[: -owner.mesh.ndim]
    return layout.splits if (layout := layout_of(weight)) else ()


def _split_of(weight: Tensor, mesh: DeviceMesh | None) -> tuple[DeviceMesh | None, Ranges]:
    """A parameter that a style has cut says itself among which ranks."""
    cuts = [split for split in _splits(weight) if split.dim is not None]
    if mesh is not None and mesh.ndim != 1:
        raise ValueError(f"linear_cross_entropy needs the 1-D mesh that splits the vocabulary, not {mesh!r}.")
    if not cuts:
        return mesh, ()
    if len(cuts) > 1 or cuts[0].dim or (mesh and mesh.get_group().ranks != cuts[0].mesh.get_group().ranks):
        raise ValueError(
            "linear_cross_entropy takes a weight that is whole, or cut along the vocabulary among the ranks of "
            "device_mesh. Give the head ColwiseParallel(), and an embedding that is tied to it RowwiseParallel()."
        )
    return cuts[0].mesh, cuts[0].ranges


@contextlib.contextmanager
def fusing(model: Module | None) -> Iterator[None]:
    """Inside, a model that can gives its `HeadInputs` in place of logits."""
    state = {} if model is None else vars(model)
    state[_FUSING] = True
    try:
        yield
    finally:
        del state[_FUSING]


def is_fusing(model: Module) -> bool:
    """A hook on the model would expect logits."""
    return _FUSING in vars(model) and not modules.has_hooks(model)


def is_plain_linear(layer: Module) -> bool:
    """Whether, styles aside, calling it does just what its weight and bias say."""
    facts = facts_of(layer)
    if facts is None or facts.kind != "linear" or facts.activation is not None or modules.has_hooks(layer):
        return False
    casts = facts.product_dtype is not None and facts.product_dtype(layer) is not None
    if getattr(layer, "_low_rank", None):
        return False
    return computes_as(layer, facts.origin) and not casts and forward_name(layer) not in vars(layer)


def head_inputs(layer: Any, hidden: Tensor) -> HeadInputs | None:
    """In place of a call of the layer, unless that would do more than a plain or column-wise product."""
    styles: list[Any] = styles_of(layer)
    if not is_plain_linear(layer):
        return None
    if not styles:
        return HeadInputs(hidden, layer.weight, layer.bias)
    style, *others = styles
    if others or not (isinstance(style, SplitLinear) and style.runs):
        return None
    whole = whole_for_split_use(placed(hidden, style.source, style.mesh, _INPUT), style.mesh.get_group(), _INPUT)
    return HeadInputs(whole, layer.weight, layer.bias, style.mesh, style.runs)
