"""`verify`: trains a user's model for a few steps, on one process and under their plan."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from hyper_parallel.context_parallel import shard_sequence
from hyper_parallel.core.objects import from_first, to_first
from hyper_parallel.core.optimizer import step_optimizer
from hyper_parallel.dtensor import DeviceMesh, init_device_mesh
from hyper_parallel.fsdp import full_state_dict, load_full_state_dict
from hyper_parallel.optim import AdamW
from hyper_parallel.optim.weight_kinds import TrainedParameters
from hyper_parallel.pipeline import PipelineSchedule
from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory, modules, ops, platform_for
from hyper_parallel.platform.api.device import DEVICE_TYPES, SHARING
from hyper_parallel.platform.common.transfers import uploaded
from hyper_parallel.platform.common.tree import tree_leaves, tree_map
from hyper_parallel.platform.common.walk import named_modules, named_parameters
from hyper_parallel.runtime import get_world_size, is_initialized, spawn
from hyper_parallel.runtime.environment import read_launch
from hyper_parallel.transport.wire import Json
from hyper_parallel.verification.compare import CALM_EPS, compare
from hyper_parallel.verification.recording import Output, Recorder, Recording
from hyper_parallel.verification.report import Check, VerificationError, VerificationReport

MOST_RANKS, MOST_STEPS = 32, 20
MOST_ELEMENTS = 64_000_000  # parameters times ranks: each rank hands in several whole copies

Batch = tuple[Any, Any]
Passes = Callable[[Batch], tuple[float, Sequence["Tensor | None"]]]  # forward and backward: the loss and the gradients


def verify(
    make_model: Callable[[], Any],
    parallelize: Callable[[Any, DeviceMesh], Any],
    make_batch: Callable[[int], tuple[Any, Any]],
    loss_fn: Callable[[Any, Any], Any],
    *,
    mesh: Mapping[str, int] | None = None,
    steps: int = 3,
    reduction: Literal["mean", "sum"] = "mean",
    parallel_loss_fn: Callable[[Any, Any, DeviceMesh], Any] | None = None,
    make_optimizer: Callable[[list[Any]], Any] | None = None,
    tolerance: float | None = None,
    check: bool = True,
    device: str = "cpu",
) -> VerificationReport:
    """Train a model for a few steps under a plan and on one process, and compare the two.

    It starts ranks, so the functions must be defined at the top level of a file. If ranks are already running, it
    uses them, and all must call it.

    Args:
        make_model: Returns a small model on the CPU. Both runs start from the same weights, seeded or not.
        parallelize: Takes the model and the mesh. Returns None, the model, or this rank's pipeline schedule.
        make_batch: Takes the step, from 0, and returns the whole batch as (inputs, target). The inputs are a tensor, a
            tuple of arguments or a dict of keyword arguments.
        loss_fn: Takes the model's output and the target, and returns a scalar.
        mesh: The size of each axis, by name. Default: {"dp": 2}, or the running ranks. The batch is cut along dim 0
            over "fsdp", "ep" and the names that start with "dp", and along dim 1 over "cp".
        reduction: Whether the whole batch's loss is the mean or the sum of the losses of those parts.
        parallel_loss_fn: Replaces `loss_fn` under the plan, and also takes the mesh.
        make_optimizer: Takes the trainable parameters, after the plan. Default: `AdamW` with an eps of 1e-3.
        tolerance: On the relative error of outputs and gradients. Default: 1e-3, or more for 16-bit outputs.
        check: Whether to raise `VerificationError` if the runs differ.
        device: Where both runs compute. The model and the batches are moved there. New ranks share the devices if
            there are too few.
    """
    running = get_world_size() if is_initialized() else read_launch(os.environ).size
    axes = {"dp": max(2, running)} if mesh is None else mesh
    functions: Json = {
        "make_model": make_model,
        "parallelize": parallelize,
        "make_batch": make_batch,
        "loss_fn": loss_fn,
    }
    optional: Json = {"parallel_loss_fn": parallel_loss_fn, "make_optimizer": make_optimizer}
    _check_functions(functions | {name: function for name, function in optional.items() if function is not None})
    size = _checked_size(axes, running)
    check_settings(steps, tolerance)
    if device not in DEVICE_TYPES:
        raise ValueError(f"device must be one of {', '.join(DEVICE_TYPES)}, not {device!r}.")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}.")
    trial = Trial(
        **functions, **optional, axes=dict(axes), steps=steps, reduction=reduction, tolerance=tolerance, device=device
    )
    report = trial.run() if size == running and (size > 1 or is_initialized()) else _on_new_ranks(trial, size)
    if check and not report.passed:
        raise VerificationError(report)
    return report


def check_settings(steps: int, tolerance: float | None) -> None:
    if type(steps) is not int or not 1 <= steps <= MOST_STEPS:
        raise ValueError(f"steps must be from 1 to {MOST_STEPS}, not {steps!r}.")
    if tolerance is not None and not (isinstance(tolerance, (int, float)) and 0 < tolerance <= 0.25):
        raise ValueError(f"tolerance is a relative error over 0 and up to 0.25, such as 1e-3, not {tolerance!r}.")


def _check_functions(functions: Mapping[str, object]) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
    if not isinstance(maker := functions["make_model"], type) and hasattr(maker, "register_forward_hook"):
        raise TypeError("make_model must be a function that builds the model, not the model: each rank needs its own.")


def _checked_size(axes: object, running: int) -> int:
    if not (isinstance(axes, Mapping) and axes) or not all(
        isinstance(name, str) and type(size) is int and size > 0 for name, size in axes.items()
    ):
        raise ValueError(f"mesh gives the size of each axis by name, as in {{'dp': 2, 'tp': 2}}, not {axes!r:.80}.")
    size: int = math.prod(axes.values())
    if running not in (1, size):
        raise ValueError(f"The mesh {dict(axes)} needs {size} ranks, but this job has {running}.")
    if size > MOST_RANKS:
        raise ValueError(f"verify runs on {MOST_RANKS} ranks at most, not {size}. Two on each axis show most faults.")
    return size


def _on_new_ranks(trial: Trial, size: int) -> VerificationReport:
    try:
        pickle.dumps(trial)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"New ranks cannot import a function that verify was given ({error}). Define it at the top level of a "
            "file, and bind its arguments with functools.partial."
        ) from None
    return spawn(_run, (trial,), size)[0]


def _run(rank: int, trial: Trial) -> VerificationReport:
    share_if_too_few(trial.device)
    return trial.run()


def share_if_too_few(device: str) -> None:
    """On a new rank, before it joins the others."""
    if device != "cpu" and 0 < get_platform().device.count(device) < read_launch(os.environ).size:
        os.environ[SHARING] = "1"


def device_notes(wanted: str, ranks: Sequence[Recording]) -> list[str]:
    device, shares = ranks[0].device, ranks[0].shares_devices and len(ranks) > 1
    if device == "cpu":
        return [] if wanted in ("auto", "cpu") else [f"There is no {wanted} device here, so it ran on the CPU."]
    return [
        f"It ran on {device}" + (", where the ranks shared devices and talked through the host." if shares else ".")
    ]


@dataclass(frozen=True)
class Trial:
    """The arguments of `verify`."""

    make_model: Callable[[], Any]
    parallelize: Callable[[Any, DeviceMesh], Any]
    make_batch: Callable[[int], Batch]
    loss_fn: Callable[[Any, Any], Any]
    axes: Mapping[str, int]
    steps: int
    parallel_loss_fn: Callable[[Any, Any, DeviceMesh], Any] | None
    make_optimizer: Callable[[list[Any]], Any] | None
    reduction: str
    tolerance: float | None
    device: str = "cpu"

    def run(self) -> VerificationReport:
        """All ranks call it, and get the same report."""
        if self.device != "cpu":
            get_platform().comm.attach(self.device)  # so that the model is built on this rank's
        model = self._new_model()
        self._check_size(model)
        mesh = init_device_mesh(self.device, tuple(self.axes.values()), mesh_dim_names=tuple(self.axes))
        references: list[Recording] = []  # stays on rank 0
        # Rank 0's weights and batches serve all, so that nothing has to be seeded.
        state, batches = from_first(lambda: self._run_alone(references.append), like=self._batches)
        load_full_state_dict(model, state)
        del state
        ranks = to_first(
            self._parallel(model, mesh, [_own_part(batch, mesh) for batch in uploaded(batches, self.device)]),
            like=lambda: (Recording, Output),
        )
        layout = ", ".join(f"{name} {size}" for name, size in self.axes.items())
        title = f"{type(model).__name__} on {get_platform().name}: {layout} against one process"

        def report() -> VerificationReport:
            checks = compare(references[0], ranks, self.axes, self.tolerance)
            return VerificationReport(title, checks, device_notes(self.device, ranks))

        return from_first(report, like=lambda: (VerificationReport, Check))

    def _new_model(self) -> Module:
        model: Module = self.make_model()
        platform_for(model)
        for _, module in named_modules(modules, model) if self.device != "cpu" else ():
            for parameter in modules.parameter_table(module).values():
                if parameter is not None and memory.device_of(parameter) == "cpu":
                    modules.set_data(parameter, memory.copy(parameter, self.device))
            buffers = modules.buffer_table(module)
            buffers.update({name: uploaded(b, self.device) for name, b in buffers.items() if b is not None})
        return model

    def _check_size(self, model: Module) -> None:
        count = sum(math.prod(p.shape) for _, p in named_parameters(modules, model))
        if not 0 < count * get_world_size() <= MOST_ELEMENTS:
            raise ValueError(
                f"verify takes 1 to {MOST_ELEMENTS // get_world_size():,} parameters on {get_world_size()} ranks, not "
                f"{count:,}. A plan that is right for a model of few, narrow layers is right for a large one."
            )

    def _batches(self) -> list[Batch]:
        return [self.make_batch(step) for step in range(self.steps)]

    def _run_alone(self, keep: Callable[[Recording], None]) -> tuple[dict[str, Any], list[Batch]]:
        model = self._new_model()
        state = {name: memory.to_numpy(value) for name, value in full_state_dict(model).items()}
        batches = self._batches()
        if not all(isinstance(batch, (tuple, list)) and len(batch) == 2 for batch in batches):
            raise TypeError("make_batch must return a pair: the model's inputs, and the target for loss_fn.")
        sent = tree_map(lambda t: t if memory.device_of(t) == "cpu" else memory.copy(t, "cpu"), batches)
        batches = uploaded(batches, self.device)
        with autograd.no_grad():
            first, again = (float(self.loss_fn(_call(model, batches[0][0]), batches[0][1])) for _ in range(2))
        if abs(first - again) > 1e-6 * abs(first):
            raise ValueError(
                f"One process gives a loss of {first:.6g}, then {again:.6g}, for the same batch, so there is nothing "
                "to compare with. Turn dropout and other randomness off in make_model."
            )
        load_full_state_dict(model, state)  # those two calls may have changed running statistics
        parameters = _trainable([model])
        passes = _passes(model, parameters, self.loss_fn)
        keep(self._train(Recorder([model], None), parameters, passes, batches, float))
        return state, sent

    def _parallel(self, model: Module, mesh: DeviceMesh, batches: Sequence[Batch]) -> Recording:
        held = list(named_modules(modules, model))  # held, so that no id is used again
        result = self.parallelize(model, mesh)
        if isinstance(result, PipelineSchedule):
            parts, has_loss = [stage.submod for stage in result.stages], result.stages[-1].is_last
            parameters, passes = _trainable(parts), _pipelined(result)
        else:
            parts, has_loss = [model if result is None else result], True
            parameters, own = _trainable(parts), self.parallel_loss_fn
            passes = _passes(parts[0], parameters, (lambda *pair: own(pair[0], pair[1], mesh)) if own else self.loss_fn)
        recorder = Recorder(parts, mesh, has_last_stage=has_loss, names={id(module): name for name, module in held})
        sharing = math.prod(size for name, size in self.axes.items() if _cuts_batch(name) or name == "cp")

        def whole_loss(loss: float) -> float:
            group = get_platform().comm.group(None, "cpu", "verify")
            own = memory.from_numpy(np.array([loss, 1.0] if has_loss else [0.0, 0.0]), "cpu")
            total, count = memory.to_numpy(group.all_reduce([own], "summing the loss")()[0])
            return float(total / count) * (sharing if self.reduction == "sum" else 1)

        return self._train(recorder, parameters, passes, batches, whole_loss)

    def _train(
        self,
        recorder: Recorder,
        parameters: list[Tensor],
        passes: Passes,
        batches: Sequence[Batch],
        whole_loss: Callable[[float], float],
    ) -> Recording:
        optimizer = (self.make_optimizer or partial(AdamW, eps=CALM_EPS))(parameters) if parameters else None
        recorder.note_weights()
        for step, batch in enumerate(batches, 1):
            with recorder.watching_outputs() if step == 1 else contextlib.nullcontext():
                loss, grads = passes(batch)
            recorder.recording.numbers.append({"loss": whole_loss(loss)})
            recorder.note_gradients(parameters, grads)
            if optimizer is not None:
                step_optimizer(optimizer, parameters, grads)
            if step in (1, len(batches)):
                recorder.note_weights()
        recorder.recording.note_device(self.device)
        return recorder.recording


def _trainable(parts: Sequence[Module]) -> list[Tensor]:
    platform_for(parts[0])
    return TrainedParameters(parts)


def _arguments(inputs: object) -> tuple[Sequence[Any], dict[str, Any]]:
    return ((), inputs) if isinstance(inputs, dict) else (inputs if isinstance(inputs, tuple) else (inputs,), {})


def _call(model: Any, inputs: object) -> object:
    args, kwargs = _arguments(inputs)
    return model(*args, **kwargs)


def _passes(model: Module, parameters: list[Tensor], loss_fn: Callable[[Any, Any], Any]) -> Passes:
    def run(batch: Batch) -> tuple[float, Sequence[Tensor | None]]:
        loss, grads = autograd.value_and_grad(lambda: loss_fn(_call(model, batch[0]), batch[1]), parameters)
        return float(loss), grads

    return run


def _pipelined(schedule: PipelineSchedule) -> Passes:
    def run(batch: Batch) -> tuple[float, Sequence[Tensor | None]]:
        args, kwargs = _arguments(batch[0])
        schedule.step(*args, target=batch[1], return_outputs=False, **kwargs)
        return (0.0 if (loss := schedule.loss) is None else float(loss)), schedule.take_gradients()

    return run


def _cuts_batch(axis: str) -> bool:
    return axis.startswith("dp") or axis in ("fsdp", "ep")


def _own_part(batch: Batch, mesh: DeviceMesh) -> Batch:
    names = mesh.mesh_dim_names or ()
    index, count = 0, 1
    for name in filter(_cuts_batch, names):
        index, count = index * mesh.size(name) + mesh.get_local_rank(name), count * mesh.size(name)
    for tensor in tree_leaves(batch):
        if tensor.ndim and tensor.shape[0] % count:
            raise ValueError(
                f"A tensor of shape {tuple(tensor.shape)} in the batch does not divide among {count} data-parallel "
                f"ranks. Let make_batch return a multiple of {count} rows."
            )

    def cut(tensor: Tensor) -> Tensor:
        if tensor.ndim:
            rows = tensor.shape[0] // count
            tensor = memory.copy(ops.narrow(tensor, 0, index * rows, rows))
        return shard_sequence(tensor, mesh["cp"]) if "cp" in names and tensor.ndim > 1 else tensor

    return tree_map(cut, batch)
