"""Runs one rank's program for one step. If it fails, all ranks stop: they would wait for it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from hyper_parallel.core.wrap import Method
from hyper_parallel.errors import CommunicationError
from hyper_parallel.pipeline.actions import BACKWARD, FORWARD, PASSES, WEIGHT_GRAD, Action, Message
from hyper_parallel.pipeline.gradients import GradientSums
from hyper_parallel.pipeline.p2p import P2PCommunicator, Parcel, Spec
from hyper_parallel.pipeline.program import Instruction, Receive, Send
from hyper_parallel.pipeline.stage import PipelineStage
from hyper_parallel.platform import Tensor, autograd, memory
from hyper_parallel.platform.common.tree import tree_leaves, tree_map
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport.arrays import DTYPES, FLOAT_DTYPES

_MOST_LETTERS = 2000
_DIFFERENTIABLE = frozenset((*FLOAT_DTYPES, "complex64", "complex128"))


class PipelineError(RuntimeError):
    """A stage raised. Its own exception is the `__cause__`; the other ranks get this text as a CommunicationError."""

    stage: int
    microbatch: int


@contextlib.contextmanager
def stopping_all_ranks() -> Iterator[None]:
    try:
        yield
    except CommunicationError:
        raise
    except BaseException as error:
        world = current_world()
        text = str(error) if isinstance(error, PipelineError) else f"{type(error).__name__}: {error}"
        world.fail(f"rank {world.rank} stopped the pipeline. {text[:_MOST_LETTERS]}")
        raise


@dataclass
class Batch:
    """A step's arguments, by micro-batch. Only the first stage's rank has `args`, and the last one's `targets`."""

    args: Sequence[Sequence[Any]]
    kwargs: Sequence[dict[str, Any]]
    targets: Sequence[Any]
    weights: Sequence[float]


class _Inlet:
    """Brings received tensors into the graph and catches their gradients. Unlike leaves, they can change in place."""

    def __init__(self, parcel: Parcel) -> None:
        self._count = len(parcel.specs)
        self.slots = [slot for slot, spec in enumerate(parcel.specs) if spec and spec.requires_grad]
        self._tensors = [cast(Tensor, parcel.tensors[slot]) for slot in self.slots]
        self._grads: Sequence[Tensor | None] = ()

    def forward(self, *anchor: Tensor) -> Sequence[Tensor]:
        tensors, self._tensors = self._tensors, []
        return [memory.alias(tensor) for tensor in tensors]

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        self._grads = grads
        return (None,)

    def take_gradients(self) -> list[Tensor | None]:
        by_slot, self._grads = dict(zip(self.slots, self._grads)), ()
        return [by_slot.get(slot) for slot in range(self._count)]


class Runner:
    """A message holds a stage's outputs and, last, the auxiliary losses so far. So these reach the last stage's loss,
    and their gradients come back, like any other tensor."""

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        p2p: P2PCommunicator,
        anchor: Tensor,
        batch: Batch,
        loss_fn: Method | None,
        sums: GradientSums | None,
        keep_outputs: bool,
    ) -> None:
        """Without `sums` nothing is recorded."""
        self._stages = {stage.stage_index: stage for stage in stages}
        self._p2p, self._anchor, self._batch, self._loss_fn, self._sums = p2p, anchor, batch, loss_fn, sums
        self._keep_outputs = keep_outputs
        self._graphs: dict[tuple[int, int], tuple[_Inlet | None, Sequence[Tensor | None]]] = {}
        self._deferred: dict[tuple[int, int], Callable[[], list[Tensor | None]]] = {}
        self._seeds: dict[tuple[object, ...], Tensor] = {}
        self.outputs: dict[int, object] = {}
        self.losses: dict[int, Tensor] = {}

    def run(self, program: Sequence[Instruction]) -> None:
        action = None
        try:
            for step in program:
                if isinstance(step, Receive):
                    self._p2p.post_receive(step.message, step.peer)
                elif isinstance(step, Send):
                    self._p2p.send(step.message, step.peer)
                else:
                    action = step
                    self._compute(action)
        except CommunicationError:
            raise
        except Exception as error:
            if action is None:
                raise
            failure = PipelineError(
                f"Stage {action.stage} failed in the {PASSES[action.kind]} pass of micro-batch {action.microbatch}: "
                f"{type(error).__name__}: {error}"
            )
            failure.stage, failure.microbatch = action.stage, action.microbatch
            raise failure from error
        self._p2p.finish_step()

    def _compute(self, action: Action) -> None:
        stage, microbatch = self._stages[action.stage], action.microbatch
        if action.kind == FORWARD:
            with autograd.record() if self._sums else autograd.no_grad():
                self._forward(stage, microbatch)
        elif action.kind == WEIGHT_GRAD:
            assert self._sums
            self._sums.add(action.stage, self._deferred.pop((action.stage, microbatch))())
        else:
            self._backward(stage, microbatch, whole=action.kind == BACKWARD)

    def _forward(self, stage: PipelineStage, microbatch: int) -> None:
        index, inlet, auxiliary = stage.stage_index, None, None
        if stage.is_first:
            args = self._batch.args[microbatch]
        else:
            parcel = self._p2p.take(Message(index - 1, index, microbatch))
            inlet, received = _Inlet(parcel), list(parcel.tensors)
            if inlet.slots:
                for slot, tensor in zip(inlet.slots, autograd.apply(inlet, [self._anchor])):
                    received[slot] = tensor
            args, auxiliary = received[:-1], received[-1]
        with stage._around_forward(microbatch):
            output = cast(Any, stage.submod)(*args, **self._batch.kwargs[microbatch])
        if stage.auxiliary_loss and (own := stage.auxiliary_loss()) is not None:
            own = self._scalar(own, "auxiliary_loss")
            auxiliary = own if auxiliary is None else auxiliary + own
        if stage.is_last:
            results = self._finish(output, auxiliary, microbatch)
        else:
            results = [*self._passed_on(output, stage), auxiliary]
            self._p2p.hand_over(Message(index, index + 1, microbatch), self._parcel(results, bool(self._sums)))
        if self._sums:
            self._graphs[index, microbatch] = inlet, [result if self._is_live(result) else None for result in results]

    def _finish(self, output: object, auxiliary: Tensor | None, microbatch: int) -> list[Tensor | None]:
        if self._keep_outputs:
            self.outputs[microbatch] = tree_map(memory.alias, output)
        if self._loss_fn is None:
            return []
        loss = self._scalar(self._loss_fn(output, self._batch.targets[microbatch]), "loss_fn")
        loss = loss if auxiliary is None else loss + auxiliary
        self.losses[microbatch] = memory.alias(loss)
        # The mean over no tokens is NaN, and so is zero times its gradient. Such a backward starts behind the loss.
        # It is not left out: other ranks may wait for it in a collective.
        return [loss] if self._batch.weights[microbatch] else [*tree_leaves(output), auxiliary]

    def _backward(self, stage: PipelineStage, microbatch: int, whole: bool) -> None:
        assert self._sums
        index = stage.stage_index
        inlet, results = self._graphs.pop((index, microbatch))
        if stage.is_last:
            grads: Sequence[Tensor | None] = [
                None if result is None else self._seed(result, self._batch.weights[microbatch]) for result in results
            ]
        else:
            grads = self._p2p.take(Message(index + 1, index, microbatch)).tensors
        pairs = [(result, grad) for result, grad in zip(results, grads) if result is not None and grad is not None]
        arguments = [result for result, _ in pairs], [grad for _, grad in pairs], self._anchor, self._sums.leaves[index]
        if whole:
            self._sums.add(index, autograd.backward(*arguments))
        elif inlet is None or not inlet.slots:
            self._deferred[index, microbatch] = lambda: autograd.backward(*arguments)
        else:
            self._deferred[index, microbatch] = autograd.backward_inputs(*arguments)
        if inlet:
            self._p2p.hand_over(Message(index, index - 1, microbatch), self._parcel(inlet.take_gradients(), False))

    def _passed_on(self, output: object, stage: PipelineStage) -> Sequence[Tensor | None]:
        device = stage.group.device_type
        values = output if isinstance(output, (tuple, list)) else (output,)
        for value in values:
            if value is not None and not memory.is_tensor(value):
                raise TypeError(
                    f"A stage passes on a tensor, or a tuple of tensors and Nones, not {type(value).__name__}. Give "
                    "other values to every rank's `step` as keyword arguments."
                )
            if value is not None and memory.device_of(value) != device:
                raise ValueError(f"An output is on '{memory.device_of(value)}', not the stage's '{device}'. Move it.")
        return values

    def _parcel(self, tensors: Sequence[Tensor | None], recorded: bool) -> Parcel:
        specs = [
            None if t is None else Spec(tuple(t.shape), memory.dtype_name(t), recorded and self._is_live(t))
            for t in tensors
        ]
        return Parcel(tuple(specs), [None if t is None else memory.alias(t) for t in tensors])

    def _is_live(self, tensor: Tensor | None) -> bool:
        """Whether a gradient can flow back through it."""
        return tensor is not None and autograd.requires_grad(tensor) and memory.dtype_name(tensor) in _DIFFERENTIABLE

    def _scalar(self, value: object, source: str) -> Tensor:
        if not memory.is_tensor(value):
            raise TypeError(f"{source} must return a scalar tensor, not {type(value).__name__}.")
        if math.prod(value.shape) != 1:
            raise ValueError(f"{source} must return a scalar, not shape {tuple(value.shape)}. Take its mean or sum.")
        return value.reshape(()) if value.ndim else value

    def _seed(self, result: Tensor, weight: float) -> Tensor:
        key = weight, memory.dtype_name(result), memory.device_of(result)
        if result.ndim:
            return memory.zeros(tuple(result.shape), *key[1:])
        if key not in self._seeds:
            self._seeds[key] = memory.from_numpy(np.array(weight, DTYPES[key[1]]), key[2])
        return self._seeds[key]
