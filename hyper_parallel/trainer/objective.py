"""What a step minimises: the mean loss of the labelled tokens, and any auxiliary losses. It also balances experts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from hyper_parallel.data.corpus import IGNORED
from hyper_parallel.data.loader import Batch
from hyper_parallel.dtensor import Shard
from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.errors import UsageError
from hyper_parallel.expert_parallel.balancing import balance_experts, forget_load, routers_of
from hyper_parallel.models.spec import ModelSpec
from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory, ops
from hyper_parallel.platform.common.collectives import ranges_of
from hyper_parallel.tensor_parallel.vocabulary import vocab_parallel_cross_entropy
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.parallel_dims import ParallelDims

Loss: TypeAlias = Callable[[Any, Any], Any]  # (logits, labels), as the framework's tensors -> the sum over tokens


class Objective:
    def __init__(self, config: Config, spec: ModelSpec, meshes: ParallelDims, loss: Loss | None) -> None:
        self._spec, self._meshes, self._loss, self._vocab_size = spec, meshes, loss, config.model.vocab_size
        self._tp, self._weight = meshes.world["tp"], 0.0
        self._experts: dict[str, int] = {}  # how many each mixture has, on any stage
        if loss is not None:
            _check_sums(loss, config)

    def loss(self, output: object, labels: Tensor) -> Tensor:
        """A micro-batch's summed loss. Tensor-parallel ranks may each have a run of the vocabulary, and all get it."""
        logits: Tensor | DTensor = self._spec.logits(output)
        if not isinstance(logits, DTensor):
            self._check(logits, labels)
        if isinstance(logits, DTensor) or logits.shape[-1] < self._vocab_size:
            if self._loss is None:
                return vocab_parallel_cross_entropy(
                    logits, labels, self._tp, ignore_index=IGNORED, reduction="sum", vocab_size=self._vocab_size
                )
            logits = (
                logits if isinstance(logits, DTensor) else DTensor.from_local(logits, self._tp, [Shard(-1)])
            ).full_tensor()
        return (
            ops.cast(self._loss(logits, labels), "float32")
            if self._loss
            else ops.cross_entropy(logits, labels, IGNORED)
        )

    def auxiliary_loss(self, part: Module) -> Tensor | None:
        """What the part's last forward adds to its micro-batch's summed loss. An evaluation adds nothing."""
        loss = self._spec.auxiliary_loss(part) if autograd.is_recording() else None
        return None if loss is None else loss * self._weight

    def count_experts(self, whole: Module) -> None:
        self._experts = {name: router.num_experts for name, router in routers_of(whole)}

    def begin_step(self, parts: Sequence[Module], batch: Batch) -> None:
        # The trainer sums over micro-batches and ranks, then divides by the tokens. That must give the mean.
        self._weight = max(1, batch.tokens) / (len(batch.micro_batches) * self._meshes.weights.size())
        for part in parts if self._experts else ():
            forget_load(part)

    def end_step(self, parts: Sequence[Module], *, skipped: bool) -> dict[str, list[list[int]]]:
        """Moves the biases. Returns what to log: for each mixture, the step's tokens that went to each expert."""
        if not self._experts:
            return {}
        platform, own = get_platform(), balance_experts(list(parts), self._meshes.weights, update_bias=not skipped)
        loads = np.concatenate([own.get(name, np.zeros(count, np.int64)) for name, count in self._experts.items()])
        if stages := self._meshes.stages:
            hosts = platform.comm.group(stages.get_group().ranks, "cpu", "metrics")
            (total,) = hosts.all_reduce([memory.from_numpy(loads, "cpu")], "collecting the load on experts")()
            loads = memory.to_numpy(total)
        return {"expert_load": [loads[run.start : run.stop].tolist() for run in ranges_of([*self._experts.values()])]}

    def _check(self, logits: Tensor, labels: Tensor) -> None:
        is_tensor, least = memory.is_tensor(logits), 1 if self._tp.size() > 1 else self._vocab_size
        if not (is_tensor and logits.shape[:-1] == labels.shape and logits.shape[-1] >= least):
            found = f"shape {tuple(logits.shape)}" if is_tensor else f"a {type(logits).__name__}"
            raise UsageError(
                f"The {self._spec.name} model must give logits of shape {(*labels.shape, self._vocab_size)}, not "
                f"{found}. Check model.vocab_size, or let its ModelSpec's `logits` pick them out of its output."
            )


def _check_sums(loss: Loss, config: Config) -> None:
    """Micro-batches and ranks are added up, so a loss that does not add up would depend on the layout."""
    generator, vocab_size = np.random.default_rng(0), config.model.vocab_size
    if not callable(loss):
        raise TypeError(f"loss must be a function of logits and labels, not a {type(loss).__name__}.")
    length = max(2, min(config.data.max_seq_len, (1 << 20) // vocab_size))
    logits, labels = (
        generator.standard_normal((3, length, vocab_size), np.float32),
        generator.integers(vocab_size, size=(3, length)),
    )
    labels[0, 0] = IGNORED

    def of(rows: slice, tokens: slice = slice(None)) -> object:
        with autograd.no_grad():
            return loss(*(memory.from_numpy(x[rows, tokens], config.train.device) for x in (logits, labels)))

    try:
        whole, again, *parts = map(of, (slice(3), slice(3), slice(1), slice(1, 3)))
    except (RuntimeError, ValueError, IndexError):  # it has the sizes built in, or the first step will show its fault
        return
    if not memory.is_tensor(whole) or whole.ndim:
        found = f"shape {tuple(whole.shape)}" if memory.is_tensor(whole) else f"a {type(whole).__name__}"
        raise UsageError(f"loss must return a scalar tensor, the sum over the tokens, not {found}.")
    cuts = {"micro-batches": parts}
    if config.train.accelerator.cp > 1:
        cuts["the pieces of a sequence that cp makes"] = [of(slice(3), slice(start, None, 2)) for start in range(2)]
    for pieces, values in cuts.items() if float(whole) == float(cast(Tensor, again)) else ():
        if not math.isclose(
            total := sum(map(float, cast(list[Tensor], values))), float(whole), rel_tol=1e-2, abs_tol=1e-6
        ):
            raise UsageError(
                f"loss does not add up over {pieces}: on random logits it gives {float(whole):.4g} for a batch, but "
                f"{total:.4g} for its two parts. Return the sum over the tokens, as with reduction='sum'. The trainer "
                "divides by the labelled tokens of all ranks."
            )
