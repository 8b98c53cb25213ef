"""Forward and backward over a step's micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor
from hyper_parallel.tensor_parallel import vocab_parallel_cross_entropy
from hyper_parallel.trainer.architectures import evaluating, logits_of
from hyper_parallel.trainer.corpus import IGNORED
from hyper_parallel.trainer.data import MicroBatch
from hyper_parallel.trainer.meshes import Meshes

LossFunction = Callable[[Tensor, Tensor], Tensor]  # (logits, labels) -> the sum over tokens


def summed_loss(meshes: Meshes, vocab_size: int) -> LossFunction:
    """Cross entropy. Each tensor-parallel rank has only its run of the vocabulary, and all get the same loss."""
    if (mesh := meshes.world["tp"]).size() > 1:
        return lambda logits, labels: vocab_parallel_cross_entropy(
            logits, labels, mesh, ignore_index=IGNORED, reduction="sum", vocab_size=vocab_size
        )
    return lambda logits, labels: get_platform().ops.cross_entropy(logits, labels, IGNORED)


class Accumulation:
    def __init__(
        self,
        model: Any,
        loss_function: LossFunction,
        reduce_every_micro_batch: bool,
        auxiliary_loss: Callable[[Any], Tensor | None] = lambda model: None,
    ) -> None:
        self.parts, self._auxiliary_loss = [model], auxiliary_loss
        self._model, self._loss_function, self._reduce_each = model, loss_function, reduce_every_micro_batch

    def __call__(
        self, micro_batches: Sequence[MicroBatch], parameters: Sequence[Tensor], weight: float
    ) -> tuple[Tensor, list[Tensor | None]]:
        """This rank's summed loss times `weight`, and the gradients of that summed over the ranks."""
        losses: list[Tensor] = []
        totals: list[Tensor | None] = [None] * len(parameters)
        for number, micro_batch in enumerate(micro_batches, 1):
            last = number == len(micro_batches)
            self._model.set_requires_gradient_sync(last or self._reduce_each)
            self._model.set_requires_all_reduce(last)
            loss, grads = get_platform().autograd.value_and_grad(partial(self._loss, micro_batch, weight), parameters)
            losses.append(loss)
            for index in reversed(range(len(totals))):  # one at a time, so that no third set of gradients exists
                if (grad := grads.pop()) is not None:
                    totals[index] = grad if (total := totals[index]) is None else total + grad
        return sum(losses[1:], losses[0]), totals

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """This rank's summed cross entropy."""
        with get_platform().autograd.no_grad(), evaluating(self._model):
            first, *others = (
                self._loss_function(logits_of(self._model, each.input_ids, **each.extras), each.labels)
                for each in micro_batches
            )
        return sum(others, first)

    def _loss(self, micro_batch: MicroBatch, weight: float) -> Tensor:
        logits = logits_of(self._model, micro_batch.input_ids, **micro_batch.extras)
        loss, extra = self._loss_function(logits, micro_batch.labels), self._auxiliary_loss(self._model)
        return (loss if extra is None else loss + extra) * weight
