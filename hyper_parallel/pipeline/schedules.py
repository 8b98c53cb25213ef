"""The schedules that users call: a plan, this rank's stages, and a step."""

from __future__ import annotations

import math
import numbers
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

from hyper_parallel.core.grads import take_gradient
from hyper_parallel.core.guards import guard_stages
from hyper_parallel.core.shards.overflow import OverflowVote
from hyper_parallel.core.wrap import Kwargs, Method
from hyper_parallel.pipeline.actions import FORWARD, stage_ranks
from hyper_parallel.pipeline.gradients import GradientSums, hold_sharded_weights
from hyper_parallel.pipeline.microbatches import Microbatches, chunk_dim, merge, split
from hyper_parallel.pipeline.p2p import P2PCommunicator
from hyper_parallel.pipeline.plan import PipelinePlan
from hyper_parallel.pipeline.program import lower
from hyper_parallel.pipeline.runner import Batch, PipelineError, Runner, stopping_all_ranks
from hyper_parallel.pipeline.stage import PipelineStage
from hyper_parallel.pipeline.ties import TiedWeights
from hyper_parallel.platform import Tensor, memory, modules, ops
from hyper_parallel.platform.common.tree import tree_leaves

Stages = PipelineStage | Sequence[PipelineStage]


class PipelineSchedule:
    """Runs this rank's stages by any plan. All ranks of the pipeline make it, and call it, together.

    Args:
        loss_fn: Takes a micro-batch's output and target, and returns a scalar. Give it on every rank, or on none:
            without it, `step` only runs forward.
        args_chunk_spec: For each positional argument, the dim to cut along, or None to pass it whole. Default: 0.
        kwargs_chunk_spec: The keyword arguments to cut, each with its dim. The others are passed untouched.
        scale_grads: Whether the objective is the mean of the micro-batches' losses, or their sum. In the mean, each
            counts by its rows when the schedule cut the batch.
        static_shapes: A promise, which is checked, that all micro-batches of a step pass alike tensors. The host
            then waits for a header once a step and not with each message, so it can run ahead of an accelerator.
    """

    def __init__(
        self,
        stages: Stages,
        plan: PipelinePlan | str | Iterable[str | Iterable[object]],
        loss_fn: Method | None = None,
        args_chunk_spec: Sequence[object] | None = None,
        kwargs_chunk_spec: Mapping[str, object] | None = None,
        *,
        scale_grads: bool = True,
        static_shapes: bool = False,
    ) -> None:
        self.stages = _checked_stages(stages)
        self.plan = plan if isinstance(plan, PipelinePlan) else PipelinePlan(plan)
        self.n_microbatches, self.scale_grads = self.plan.n_microbatches, scale_grads
        self._group = self.stages[0].group
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of an output and a target, not {type(loss_fn).__name__}.")
        self._loss_fn = loss_fn
        self._arg_dims = None if args_chunk_spec is None else list(map(chunk_dim, args_chunk_spec))
        self._kwarg_dims = {name: chunk_dim(spec) for name, spec in (kwargs_chunk_spec or {}).items()}
        self._check_fit()
        forwards = [[action for action in row if action.kind == FORWARD] for row in self.plan.actions]
        self._training_program = lower(self.plan.actions)[self._group.index]
        self._forward_program = lower(forwards)[self._group.index]
        self._name = (
            f"a pipeline of {self.plan.num_stages} stages and {self.n_microbatches} micro-batches "
            f"(plan {zlib.crc32(str(self.plan).encode()):08x}{', static shapes' if static_shapes else ''})"
        )
        device = self._group.device_type
        self._p2p = P2PCommunicator(self._group, static_shapes)
        self._anchor = modules.new_parameter(memory.zeros((1,), "float32", device))
        self._weighted_losses: list[tuple[float, Tensor]] = []
        self._group.note(f"making {self._name}")
        self._ties = TiedWeights(self.stages)
        self._overflow = OverflowVote(self._group)

    def step(
        self,
        *args: object,
        target: object = None,
        losses: list[Any] | None = None,
        return_outputs: bool = True,
        loss_weights: Sequence[float] | None = None,
        loss_kwargs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> Any:
        """Run forward and backward over one batch, and add to the gradients.

        Args:
            args: The first stage's inputs. Other ranks ignore them.
            target: For `loss_fn`, cut along dim 0. Only the last stage's rank reads it, and the next three.
            losses: Filled with each micro-batch's loss, unweighted.
            return_outputs: Whether to keep the last stage's outputs, and return them joined. Other ranks return None.
            loss_weights: The objective is the sum of each micro-batch's loss times its weight, whatever `scale_grads`.
            loss_kwargs: Given whole to each call of `loss_fn`.
            kwargs: Given to every stage on this rank.
        """
        return self._run(
            self._loss_fn is not None, args, kwargs, target, losses, return_outputs, loss_weights, loss_kwargs
        )

    def eval(
        self,
        *args: object,
        target: object = None,
        losses: list[Any] | None = None,
        return_outputs: bool = True,
        loss_weights: Sequence[float] | None = None,
        loss_kwargs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> Any:
        """Like `step`, but only forward, with nothing recorded. Without a target there is no loss."""
        return self._run(False, args, kwargs, target, losses, return_outputs, loss_weights, loss_kwargs)

    @property
    def loss(self) -> Tensor | None:
        """The last call's objective, in float32, on the last stage's rank."""
        losses = [(weight, ops.cast(loss, "float32")) for weight, loss in self._weighted_losses]
        # A loss that does not count may be NaN.
        terms = [
            loss * weight if weight else memory.zeros((), "float32", memory.device_of(loss)) for weight, loss in losses
        ]
        return sum(terms[1:], terms[0]) if terms else None

    def parameters(self) -> list[Tensor]:
        """The trainable parameters of this rank's stages, in order, and each once."""
        return list({id(parameter): parameter for stage in self.stages for parameter in stage.parameters()}.values())

    def take_gradients(self) -> tuple[Tensor | None, ...]:
        """Like `PipelineStage.take_gradients`, for `parameters()`."""
        return tuple(map(take_gradient, self.parameters()))

    def _run(
        self,
        training: bool,
        args: Sequence[object],
        kwargs: Kwargs,
        target: object,
        losses: list[object] | None,
        return_outputs: bool,
        loss_weights: Sequence[float] | None,
        loss_kwargs: Mapping[str, object] | None,
    ) -> object:
        has_loss = training or target is not None
        with stopping_all_ranks(), ExitStack() as cleanup:
            if training and all(action.kind == FORWARD for action in self.plan.actions[0]):
                raise ValueError("This plan has no backward passes. Add them, or call `eval`.")
            self._group.note(f"{'training' if training else 'running only forward in'} {self._name}")
            batch = self._cut(args, kwargs, target, loss_weights)
            self._ties.equalize()
            if training:
                self._ties.before_step()
            parameters = [stage.parameters() for stage in self.stages] if training else []
            held = hold_sharded_weights(self.stages, cleanup)
            sums = GradientSums(self.stages, parameters, held) if training else None
            loss_fn = partial(self._loss_fn, **loss_kwargs or {}) if has_loss and self._loss_fn is not None else None
            runner = Runner(self.stages, self._p2p, self._anchor, batch, loss_fn, sums, return_outputs)
            try:
                runner.run(self._training_program if training else self._forward_program)
            except PipelineError as error:
                error.args = (f"{error}{self._uncut_hint(kwargs)}",)
                raise
            if sums:
                sums.deliver()
                self._ties.sum_gradients()
                guard_stages(parameters, self._overflow)
        if training:
            self._ties.refuse_likely_ties()  # all ranks raise alike, so none needs stopping
        self._weighted_losses = [(batch.weights[i], loss) for i, loss in sorted(runner.losses.items())]
        if losses is not None and self.stages[-1].is_last:
            losses[:] = [loss for _, loss in self._weighted_losses]
        outputs = [runner.outputs[i] for i in sorted(runner.outputs)]
        return merge(outputs) if outputs else None

    def _uncut_hint(self, kwargs: Kwargs) -> str:
        """torch cuts keyword arguments by default, so its users are likely to fail this way."""
        whole = {
            key: 0
            for key, value in kwargs.items()
            if key not in self._kwarg_dims and not isinstance(value, Microbatches) and tree_leaves(value)
        }
        hint = f"\nKeyword arguments reach each micro-batch whole. To cut them, pass kwargs_chunk_spec={whole}."
        return hint if whole and self.n_microbatches > 1 else ""

    def _cut(self, args: Sequence[object], kwargs: Kwargs, target: object, weights: Sequence[float] | None) -> Batch:
        count = self.n_microbatches
        args = args if self.stages[0].is_first else ()
        dims = [0] * len(args) if self._arg_dims is None or not args else self._arg_dims
        if len(dims) != len(args):
            raise ValueError(f"args_chunk_spec has {len(dims)} entries, but there are {len(args)} arguments.")
        columns = [split(arg, dim, count, f"Argument {i}") for i, (arg, dim) in enumerate(zip(args, dims))]
        named = {key: split(value, self._kwarg_dims.get(key), count, key) for key, value in kwargs.items()}
        target = target if self.stages[-1].is_last else None
        targets = split(target, 0, count, "The target")
        return Batch(
            [[column[i] for column in columns] for i in range(count)],
            [{key: column[i] for key, column in named.items()} for i in range(count)],
            targets,
            self._weights(weights, () if isinstance(target, Microbatches) else targets),
        )

    def _weights(self, given: Sequence[float] | None, cut_targets: Sequence[object]) -> list[float]:
        count = self.n_microbatches
        if given is not None:
            weights = given.tolist() if hasattr(given, "tolist") else list(given)
            if len(weights) != count or not all(isinstance(w, numbers.Real) and math.isfinite(w) for w in weights):
                raise ValueError(f"loss_weights must be {count} finite numbers, one a micro-batch, not {given!r:.200}.")
            return list(map(float, weights))
        if not self.scale_grads:
            return [1.0] * count
        rows = [
            next((tensor.shape[0] for tensor in tree_leaves(target) if tensor.ndim), 1) for target in cut_targets
        ] or [1] * count
        total = sum(rows)
        return [row / total for row in rows]

    def _check_fit(self) -> None:
        plan, group, num_stages = self.plan, self._group, self.stages[0].num_stages
        if (len(plan.actions), plan.num_stages) != (group.size, num_stages):
            raise ValueError(
                f"The plan has {plan.num_stages} stages on {len(plan.actions)} ranks, but the pipeline has "
                f"{num_stages} on {group.size}. Pass all of this rank's stages, each with the pipeline's `group`."
            )
        expected = sorted(stage for stage, rank in stage_ranks(plan.actions).items() if rank == group.index)
        if (given := [stage.stage_index for stage in self.stages]) != expected:
            raise ValueError(f"The plan puts stages {expected} on the pipeline's rank {group.index}, not {given}.")


class PipelineScheduleSingle(PipelineSchedule):
    """The base of the schedules that usually have one stage a rank."""


class PipelineScheduleMulti(PipelineSchedule):
    """The base of the schedules that are made for several stages a rank."""


class _NamedSchedule(PipelineSchedule):
    _plan_name: ClassVar[str]

    def __init__(
        self,
        stages: Stages | None = None,
        n_microbatches: int = 0,
        loss_fn: Method | None = None,
        args_chunk_spec: Sequence[object] | None = None,
        kwargs_chunk_spec: Mapping[str, object] | None = None,
        *,
        scale_grads: bool = True,
        static_shapes: bool = False,
        stage: PipelineStage | None = None,  # its name in torch, where there is one
    ) -> None:
        own = _checked_stages(stage or stages)
        plan = PipelinePlan.named(self._plan_name, own[0].group.size, n_microbatches, len(own))
        super().__init__(
            own, plan, loss_fn, args_chunk_spec, kwargs_chunk_spec, scale_grads=scale_grads, static_shapes=static_shapes
        )


class ScheduleGPipe(_NamedSchedule, PipelineScheduleSingle):
    """All forwards, then all backwards. It holds the activations of every micro-batch."""

    _plan_name = "gpipe"


class Schedule1F1B(_NamedSchedule, PipelineScheduleSingle):
    """GPipe's bubble, with the activations of one micro-batch a stage at most."""

    _plan_name = "1f1b"


class ScheduleInterleaved1F1B(_NamedSchedule, PipelineScheduleMulti):
    """Several stages a rank, stage s on rank s % ranks. With v of them, the bubble is 1/v of 1F1B's."""

    _plan_name = "interleaved"


class ScheduleZeroBubble(_NamedSchedule, PipelineScheduleSingle):
    """Defers weight gradients into the bubble, with no more forwards in flight than 1F1B's first stage has."""

    _plan_name = "zero_bubble"


class ScheduleLoopedBFS(_NamedSchedule, PipelineScheduleMulti):
    """GPipe over several stages a rank: each stage runs all micro-batches before the rank's next stage begins."""

    _plan_name = "looped_bfs"


class ScheduleInterleavedZeroBubble(_NamedSchedule, PipelineScheduleMulti):
    """Interleaved 1F1B that defers weight gradients into the bubble."""

    _plan_name = "interleaved_zero_bubble"


class ScheduleZBVZeroBubble(_NamedSchedule, PipelineScheduleMulti):
    """ZB-V: of p ranks, rank r has stages r and 2p - 1 - r. So rank 0 takes both the inputs and the target."""

    _plan_name = "zbv_zero_bubble"


def get_schedule_class(schedule_name: str) -> type[PipelineSchedule]:
    """By torch's name, such as "Interleaved1F1B", or by that of its plan. Case and underscores do not matter."""
    named = _NamedSchedule.__subclasses__()
    classes = {c.__name__.removeprefix("Schedule"): c for c in (*named, PipelineScheduleSingle, PipelineScheduleMulti)}
    for name, found in classes.items():
        names = name.lower(), getattr(found, "_plan_name", name).replace("_", "")
        if str(schedule_name).lower().replace("_", "") in names:
            return found
    raise ValueError(f"Unknown pipeline schedule {schedule_name!r}. Use one of {', '.join(classes)}.")


def _checked_stages(stages: object) -> list[PipelineStage]:
    own: list[Any] = list(stages) if isinstance(stages, (list, tuple)) else [stages]
    if not own or not all(isinstance(stage, PipelineStage) for stage in own):
        raise TypeError(f"Expected a PipelineStage or a list of them, not {stages!r:.80}.")
    if len({(stage.num_stages, stage.group.ranks) for stage in own}) > 1:
        raise ValueError("The stages of one schedule must have the same num_stages and group.")
    return sorted(own, key=lambda stage: stage.stage_index)
