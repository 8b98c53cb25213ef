"""Lets the framework's own cross-entropy take logits that are split along the vocabulary."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hyper_parallel.core.shards.answers import install_guards
from hyper_parallel.dtensor.dtensor import DTensor, handling
from hyper_parallel.platform import Tensor, memory, ops
from hyper_parallel.tensor_parallel.vocabulary import vocab_parallel_cross_entropy


@contextmanager
def loss_parallel() -> Iterator[None]:
    """Inside, the framework's `cross_entropy` and `CrossEntropyLoss` take a DTensor of logits, and never gather it.

    The loss is a plain tensor, the same on all ranks, and its backward may run outside. On MindSpore, call the
    function through its module, as `ops.cross_entropy`.
    """
    install_guards()
    with handling("cross_entropy", _cross_entropy):
        yield


def _cross_entropy(
    logits: Tensor | DTensor,
    target: Tensor | DTensor,
    weight: Tensor | DTensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if label_smoothing or size_average is not None or reduce is not None:
        raise ValueError(
            "Under loss_parallel, cross_entropy takes no label_smoothing, size_average or reduce. Leave them out, or "
            "pass logits.full_tensor()."
        )
    if not isinstance(logits, DTensor):
        raise TypeError("Under loss_parallel the logits must be the DTensor. Give the head use_local_output=False.")
    for dim in range(1, logits.ndim - 1):  # torch has the classes second
        logits = logits.transpose(dim, dim + 1)
    labels, dtype = _whole(target), memory.dtype_name(logits.to_local())
    if weight is None:
        loss = vocab_parallel_cross_entropy(logits, labels, ignore_index=ignore_index, reduction=reduction)
        return ops.cast(loss, dtype)
    if reduction not in ("mean", "sum", "none") or tuple(weight.shape) != logits.shape[-1:]:
        raise ValueError(
            f"cross_entropy takes a weight of shape {logits.shape[-1:]} and the reduction 'mean', 'sum' or 'none', "
            f"not {tuple(weight.shape)} and {reduction!r}."
        )
    losses = vocab_parallel_cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none")
    counted = ~ops.equal(labels, ignore_index)
    weights = ops.embedding(ops.where(counted, labels, 0), _whole(weight).reshape((-1, 1))).reshape(labels.shape)
    weights = ops.where(counted, weights, 0)
    losses = losses * weights
    if reduction != "none":
        losses = ops.sum(losses) if reduction == "sum" else ops.sum(losses) / ops.sum(weights)
    return ops.cast(losses, dtype)


def _whole(value: Tensor | DTensor) -> Tensor:
    return value.full_tensor() if isinstance(value, DTensor) else value
