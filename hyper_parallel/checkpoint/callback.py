"""Saves and resumes sharded checkpoints in MindSpore's `Model.train`."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np
from typing_extensions import Self

from hyper_parallel.checkpoint.folders import latest_checkpoint, prune_checkpoints
from hyper_parallel.checkpoint.load import load_checkpoint
from hyper_parallel.checkpoint.reader import Checkpoint, PathLike, as_folder
from hyper_parallel.checkpoint.save import save_checkpoint
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.nn.layer import Layer
from hyper_parallel.platform import Module, Tensor, memory, modules
from hyper_parallel.platform.common.walk import named_parameters

_PATTERN = "step-" + "[0-9]" * 8


class CheckpointCallback:
    """A `mindspore.train.Callback`, in place of `ModelCheckpoint`. Every rank must pass one.

    A run that resumes reads the batches that it has already trained on, and passes over them.

    Args:
        directory: It gets a checkpoint, such as step-00000100, every `save_checkpoint_steps` and at the end.
        keep_checkpoint_max: Older ones are removed. None keeps all.
        resume: Go on from the newest whole one. If not, there must be none.
        network: What to save (default: the Model's network, without MindSpore's cells for the loss and the step).
        optimizer: By default the Model's, or that of its `TrainOneStepCell`.
        scheduler: As for `save_checkpoint`.

    Attributes:
        resumed_step: That of the checkpoint which it went on from, or 0.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        plain: type = cls
        callback: Self = object.__new__(_with_native_base(plain))
        return callback

    def __init__(
        self,
        directory: PathLike,
        save_checkpoint_steps: int,
        keep_checkpoint_max: int | None = 5,
        *,
        resume: bool = True,
        network: Module | None = None,
        optimizer: object = None,
        scheduler: object = None,
    ) -> None:
        kept = 1 if keep_checkpoint_max is None else keep_checkpoint_max
        for name, value in ("save_checkpoint_steps", save_checkpoint_steps), ("keep_checkpoint_max", kept):
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        self._folder, self._every, self._keep = as_folder(directory), save_checkpoint_steps, keep_checkpoint_max
        self._may_resume, self._network, self._optimizer, self._scheduler = resume, network, optimizer, scheduler
        self.resumed_step = self._step = self._saved_step = 0
        self._latest: Checkpoint | None = None
        self._stepper: Any = None
        self._own_forward: dict[str, object] | None = None  # of the stepper, while it passes over batches

    def on_train_begin(self, run_context: Any) -> None:
        run, is_first = run_context.original_args(), self._stepper is None
        if run.dataset_sink_mode:
            raise ValueError("CheckpointCallback must see each step. Pass Model.train dataset_sink_mode=False.")
        self._stepper = run.train_network
        self._network = _backbone(run.network) if self._network is None else self._network
        candidates = (self._optimizer, run.optimizer, getattr(self._stepper, "optimizer", None))
        if (optimizer := next((each for each in candidates if each is not None), None)) is None:
            raise ValueError("CheckpointCallback finds no optimizer in this Model. Pass it `optimizer`.")
        self._optimizer = optimizer
        if is_first and (latest := latest_checkpoint(self._folder, _PATTERN)):
            if not self._may_resume:
                raise FileExistsError(f"{latest.path} is from an earlier run. Resume it, or use another directory.")
            if not (isinstance(latest.extra, dict) and {"step", "outputs", "scalars"} <= latest.extra.keys()):
                raise ValueError(f"{latest.path} is not from a CheckpointCallback. Use another directory.")
            self._latest, self.resumed_step = latest, latest.extra["step"]
            self._saved_step = self.resumed_step
            self._load(latest)

    def on_train_epoch_begin(self, run_context: Any) -> None:
        run = run_context.original_args()
        self._step = max(self._step, (run.cur_epoch_num - 1) * run.batch_num)  # `initial_epoch` leaves some out

    def on_train_step_begin(self, run_context: Any) -> None:
        self._step += 1
        if self._latest and self._step <= self.resumed_step and self._own_forward is None:
            # Model.train cannot begin within an epoch. Other callbacks see the last saved loss meanwhile.
            values = [memory.from_numpy(np.array(*each), "cpu") for each in self._latest.extra["outputs"]]
            state, name = vars(self._stepper), modules.forward_name
            self._own_forward = {name: state[name]} if name in state else {}
            state[name] = lambda *batch: values[0] if len(values) == 1 else tuple(values)

    def on_train_step_end(self, run_context: Any) -> None:
        if self._latest and self._step == self.resumed_step:
            self._stop_passing()
            self._load(self._latest)  # other callbacks may have moved the learning rate and the generators
        elif self._step > self._saved_step and self._step % self._every == 0:
            self._save(run_context.original_args().net_outputs)

    def on_train_end(self, run_context: Any) -> None:
        if self._step > self._saved_step:
            self._save(run_context.original_args().net_outputs)

    def __exit__(self, *error: object) -> None:
        self._stop_passing()

    def _stop_passing(self) -> None:
        if self._own_forward is not None:
            del vars(self._stepper)[modules.forward_name]
            vars(self._stepper).update(self._own_forward)
            self._own_forward = None

    def _save(self, outputs: object) -> None:
        path, scalars = self._folder / f"step-{self._step:08d}", self._scalars()
        firsts = [_first(each) for each in (outputs if isinstance(outputs, (tuple, list)) else [outputs])]
        extra = {"step": self._step, "outputs": firsts, "scalars": {name: _first(p) for name, p in scalars.items()}}
        save_checkpoint(path, self._parts(), self._optimizer, scheduler=self._scheduler, extra=extra)
        self._saved_step = self._step
        if keep := self._keep:
            everyone = ObjectCollectives("removing old checkpoints")
            everyone.on_first(lambda: len(prune_checkpoints(self._folder, keep, _PATTERN, newest=path)))

    def _load(self, checkpoint: Checkpoint) -> None:
        load_checkpoint(checkpoint.path, self._parts(), self._optimizer, scheduler=self._scheduler)
        for name, parameter in self._scalars().items():
            if saved := checkpoint.extra["scalars"].get(name):
                memory.write(parameter, memory.from_numpy(np.array([saved[0]], saved[1]), "cpu"))

    def _scalars(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._of_stepper().items() if not _is_array(p)}

    def _parts(self) -> list[Module]:
        arrays = {f"train_step/{name}": p for name, p in self._of_stepper().items() if _is_array(p)}
        modules.parameter_table(holder := Layer()).update(arrays)
        return [self._network, holder]

    def _of_stepper(self) -> dict[str, Tensor]:
        """What the cell which steps keeps for itself, such as the loss scale or an average of the weights."""
        owners = [each for each in (self._network, self._optimizer) if isinstance(each, modules.base)]
        saved = {id(parameter) for owner in owners for _, parameter in named_parameters(modules, owner)}
        return {name: p for name, p in named_parameters(modules, self._stepper) if id(p) not in saved}


def _is_array(parameter: Tensor) -> bool:
    return layout_of(parameter) is not None or memory.shape_of(parameter) not in ((), (1,))


def _first(value: Any) -> tuple[object, str]:
    if not (memory.is_tensor(value) or isinstance(value, (int, float))):
        value = 0
    array = memory.to_numpy(value) if memory.is_tensor(value) else np.array(value)
    return (array.flat[0].item() if array.size else 0), array.dtype.name


def _backbone(cell: Any) -> Module:
    while any(cls.__module__.startswith("mindspore.nn.wrap.") for cls in type(cell).__mro__):
        if (inner := getattr(cell, "backbone_network", getattr(cell, "network", None))) is None:
            break
        cell = inner
    return cell


@functools.cache
def _with_native_base(plain: Any) -> Any:
    """`Model.train` takes only subclasses of its own Callback, and importing this package loads no framework."""
    base = importlib.import_module("mindspore.train").Callback
    return plain if issubclass(plain, base) else type(plain.__name__, (plain, base), {"__module__": plain.__module__})
