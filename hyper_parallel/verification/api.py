"""`verify`, for a model and a plan of the user's own."""

from __future__ import annotations

import math
import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any, Literal

from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.runtime import get_world_size, is_initialized, spawn
from hyper_parallel.runtime.environment import read_launch
from hyper_parallel.verification.report import VerificationError, VerificationReport
from hyper_parallel.verification.trial import Trial

MOST_RANKS, MOST_STEPS = 32, 20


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
) -> VerificationReport:
    """Train a model for a few steps under a plan and on one process, and compare the two.

    It starts CPU ranks, so the functions must be defined at the top level of a file. If ranks are already running, it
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
    """
    running = get_world_size() if is_initialized() else read_launch(os.environ).size
    axes = {"dp": max(2, running)} if mesh is None else mesh
    functions = {"make_model": make_model, "parallelize": parallelize, "make_batch": make_batch, "loss_fn": loss_fn}
    optional = {"parallel_loss_fn": parallel_loss_fn, "make_optimizer": make_optimizer}
    _check_functions(functions | {name: function for name, function in optional.items() if function is not None})
    size = _checked_size(axes, running)
    check_settings(steps, tolerance)
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}.")
    trial = Trial(
        make_model,
        parallelize,
        make_batch,
        loss_fn,
        dict(axes),
        steps,
        parallel_loss_fn,
        make_optimizer,
        reduction,
        tolerance,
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
    return trial.run()
