"""What a step minimises: the mean loss of the labelled tokens, and any auxiliary losses. It also balances experts."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from hyper_parallel.core.replicas import fingerprint
from hyper_parallel.data.loader import Batch, MicroBatch
from hyper_parallel.data.samples import IGNORED
from hyper_parallel.dtensor import Shard
from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.errors import UsageError, listed
from hyper_parallel.expert_parallel.balancing import balance_experts, forget_load, routers_of
from hyper_parallel.models.spec import ModelSpec
from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory, modules, ops
from hyper_parallel.platform.common.collectives import gathered_numbers, ranges_of
from hyper_parallel.platform.common.transfers import check_later
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.tensor_parallel.fused_loss import HeadInputs, fusing
from hyper_parallel.tensor_parallel.vocabulary import vocab_parallel_cross_entropy
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.parallel_dims import ParallelDims
from hyper_parallel.transport.arrays import HALF_DTYPES, Array

_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError)
Loss: TypeAlias = Callable[[Any, Any], Any]  # (logits, labels), as the framework's tensors -> the sum over tokens


class Objective:
    def __init__(self, config: Config, spec: ModelSpec, meshes: ParallelDims, loss: Loss | None) -> None:
        self._spec, self._meshes, self._loss, self._vocab_size = spec, meshes, loss, config.model.vocab_size
        self._tp, self._weight = meshes.world["tp"], 0.0
        self._device, self._fuses = config.train.device, config.train.fused_loss and loss is None
        self._tp_checks = get_platform().comm.group(self._tp.get_group().ranks, self._device, "checks")
        self._experts: dict[str, int] = {}  # how many each mixture has, on any stage
        self._busy, self._has_idle = 0, False  # this rank's micro-batches of the step that hold samples
        self._forwards = Counter[int]()  # of the step so far, by the part's id
        self._loads: dict[int, list[Tensor | None]] = {}  # of each part's routers, before its first idle forward
        self._logit_widths: tuple[int, int] | None = None  # this rank's and the whole, once they are known
        self._is_loss_tried = loss is None or _check_sums(loss, config)

    def fusing(self, last_part: Module) -> AbstractContextManager[None]:
        """Goes around the forwards whose outputs come to `loss`."""
        return fusing(self._spec._head_owner(last_part) if self._fuses else None)

    def loss(self, output: object, micro_batch: MicroBatch) -> Tensor:
        """A micro-batch's summed loss. Tensor-parallel ranks may each have a run of the vocabulary, and all get it."""
        labels = micro_batch.labels
        if isinstance(output, HeadInputs):
            return output.loss(labels if micro_batch.host_labels is None else micro_batch.host_labels, IGNORED)
        logits: Tensor | DTensor = self._spec.logits(output)
        width = logits.shape[-1] if isinstance(logits, DTensor) else self._whole_width(logits, labels)
        if isinstance(logits, DTensor) or logits.shape[-1] < width:
            if self._loss is None:
                return vocab_parallel_cross_entropy(
                    logits, labels, self._tp, ignore_index=IGNORED, reduction="sum", vocab_size=width
                )
            split = logits if isinstance(logits, DTensor) else DTensor.from_local(logits, self._tp, [Shard(-1)])
            logits = split.full_tensor()
        if self._loss is None:
            return ops.cross_entropy(logits, labels, IGNORED)
        try:  # a sum over many tokens would overflow in float16, and lose its digits in bfloat16
            wide = ops.cast(logits, "float32") if memory.dtype_name(logits) in HALF_DTYPES else logits
            return ops.cast(self._loss(wide, labels), "float32")
        except _SHAPE_ERRORS as error:
            if self._is_loss_tried:
                raise
            raise UsageError(
                f"loss failed on logits of shape {tuple(logits.shape)} and labels of shape {tuple(labels.shape)}: "
                f"{str(error).rstrip('.')}. The vocabulary is the last dim; a framework's cross-entropy needs "
                "both flattened first."
            ) from error

    def auxiliary_loss(self, part: Module) -> Tensor | None:
        """What the part's last forward adds to its micro-batch's summed loss. An evaluation adds nothing."""
        loss = self._spec.auxiliary_loss(part) if autograd.is_recording() else None
        if loss is not None and self._tp.size() > 1 and type(self._spec).auxiliary_loss is not ModelSpec.auxiliary_loss:
            own = ops.cast(memory.alias(memory.contiguous(loss), (1,)), "float32")
            wait = self._tp_checks.all_gather([own], [(self._tp.size(),)], "comparing auxiliary losses")
            check_later(self._check_alike, wait())
        if not autograd.is_recording():
            return None
        self._forwards[id(part)] += 1
        self._note_load(part)
        # An idle micro-batch keeps its graph, whose backward the other ranks may wait for.
        return None if loss is None else loss * (self._weight if self._forwards[id(part)] <= self._busy else 0.0)

    @property
    def has_experts(self) -> bool:
        return bool(self._experts)

    def count_experts(self, whole: Module) -> None:
        self._experts = {name: router.num_experts for name, router in routers_of(whole)}
        if self._meshes.experts and not (self._experts or type(self._spec)._apply_plans is not ModelSpec._apply_plans):
            raise UsageError(
                f"ep spreads experts, and the {self._spec.name} model has no MixtureOfExperts. Set ep to 1."
            )

    def begin_step(self, parts: Sequence[Module], batch: Batch) -> None:
        # The trainer sums over micro-batches and ranks, then divides by the tokens. That must give the mean.
        count = len(batch.micro_batches)
        self._weight = max(1, batch.tokens) / (count * self._meshes.weights.size() * batch.filled)
        self._busy, self._has_idle = count - batch.idle, batch.idle > 0
        self._forwards.clear()
        for part in parts if self._experts else ():
            forget_load(part)
            self._note_load(part)

    def end_step(self, parts: Sequence[Module], *, skipped: bool) -> dict[str, list[list[int]]]:
        """Moves the biases. Returns what to log: for each mixture, the step's tokens that went to each expert."""
        if not self._experts:
            return {}
        platform, own = get_platform(), balance_experts(list(parts), self._meshes.weights, update_bias=not skipped)
        loads = np.concatenate([own.get(name, np.zeros(count, np.int64)) for name, count in self._experts.items()])
        if stages := self._meshes.stages:
            group = platform.comm.group(stages.get_group().ranks, self._device, "metrics")
            (total,) = group.all_reduce([memory.from_numpy(loads, self._device)], "collecting the load on experts")()
            loads = memory.to_numpy(total)
        return {"expert_load": [loads[run.start : run.stop].tolist() for run in ranges_of([*self._experts.values()])]}

    def _note_load(self, part: Module) -> None:
        """Takes back what a model that routes padding too has counted in an idle forward."""
        if self._experts and self._has_idle and (done := self._forwards[id(part)]) >= self._busy:
            tallies = [router.tally for _, router in routers_of(part)]
            if done == self._busy:
                self._loads[id(part)] = [tally.load for tally in tallies]
            for tally, load in zip(tallies, self._loads[id(part)]):
                tally.load = load

    def _whole_width(self, logits: Tensor, labels: Tensor) -> int:
        """A head may be wider than the vocabulary, so only the values tell whether the tp ranks have split it."""
        is_tensor, width = memory.is_tensor(logits), 0
        if is_tensor and logits.shape[:-1] == labels.shape:
            width = own = logits.shape[-1]
            if self._logit_widths and self._logit_widths[0] == own:
                width = self._logit_widths[1]
            elif self._tp.size() > 1:
                sample = fingerprint(logits, min(math.prod(logits.shape), 4 * own), 16)
                row = np.append(sample, own).astype(np.float32)
                table = gathered_numbers(self._tp_checks, row, "comparing logits")
                samples, widths = np.nan_to_num(table[:, :-1], posinf=0, neginf=0), table[:, -1]
                are_alike = np.ptp(samples, 0).max() <= 1e-3 * np.abs(samples).max() and not np.ptp(widths)
                width = own if are_alike and (samples.any() or own >= self._vocab_size) else int(widths.sum())
                if samples.any():  # a head of zeros shows nothing yet
                    self._logit_widths = own, width
        if width < self._vocab_size:
            found = f"shape {tuple(logits.shape)}" if is_tensor else f"a {type(logits).__name__}"
            raise UsageError(
                f"The {self._spec.name} model must give logits of shape {(*labels.shape, self._vocab_size)}, not "
                f"{found}. Check model.vocab_size, or let its ModelSpec's `logits` pick them out of its output."
            )
        return width

    def _check_alike(self, values: Array) -> None:
        if not np.allclose(values, values[0], 1e-3, 0, equal_nan=True):
            raise UsageError(
                f"The auxiliary loss of the {self._spec.name} model differs between the tp ranks: "
                f"{values.tolist()}. Compute it from activations that are whole on each of them, as they "
                "are between blocks without sequence parallelism."
            )


def _check_sums(loss: Loss, config: Config) -> bool:
    """Micro-batches and ranks are added up, so a loss that does not add up would depend on the layout.

    Returns whether the loss could be tried.
    """
    generator, vocab_size = np.random.default_rng(0), config.model.vocab_size
    if not callable(loss):
        raise TypeError(f"loss must be a function of logits and labels, not a {type(loss).__name__}.")
    held = named_parameters(modules, loss) if isinstance(loss, modules.base) else ()
    if names := [name for name, parameter in held if autograd.requires_grad(parameter)]:
        warnings.warn(f"Only the model is trained, and not the loss's {listed(names, most=3)}.", stacklevel=4)
    length = max(2, min(config.data.max_seq_len, (1 << 20) // vocab_size))
    logits = generator.standard_normal((3, length, vocab_size), np.float32)
    labels = generator.integers(vocab_size, size=(3, length))
    labels[0, 0] = IGNORED

    def of(rows: slice, tokens: slice = slice(None)) -> float:
        with autograd.no_grad():
            value = loss(*(memory.from_numpy(x[rows, tokens], config.train.device) for x in (logits, labels)))
        if not memory.is_tensor(value) or value.ndim:
            found = f"shape {tuple(value.shape)}" if memory.is_tensor(value) else f"a {type(value).__name__}"
            raise UsageError(f"loss must return a scalar tensor, the sum over the tokens, not {found}.")
        return float(value)

    try:
        whole, *again = (of(slice(3)) for _ in range(4))  # they differ if it draws random numbers
        totals = {"micro-batches": of(slice(1)) + of(slice(1, 3))}
        if config.train.accelerator.cp > 1:
            totals["the pieces of a sequence that cp makes"] = sum(of(slice(3), slice(i, None, 2)) for i in range(2))
    except UsageError:
        raise
    except _SHAPE_ERRORS as error:
        warnings.warn(
            f"loss could not be tried on logits of shape {logits.shape} ({error}). Make sure that it returns the sum "
            "over the tokens, and not their mean.",
            stacklevel=4,
        )
        return False
    noise = 30 * max(abs(value - whole) for value in again)
    for pieces, total in totals.items():
        if not math.isclose(total, whole, rel_tol=1e-4, abs_tol=1e-6 + noise):
            raise UsageError(
                f"loss does not add up over {pieces}: on random logits it gives {whole:.6g} for a batch, but "
                f"{total:.6g} for its two parts. Let each of its terms be a sum over the tokens, as with "
                "reduction='sum'. The trainer divides by the labelled tokens of all ranks."
            )
    return True
