"""The state of optimizers and schedulers on MindSpore.

Its optimizers make all their state at once: tuples of Parameters that run parallel to the weights, and a few
scalars for all weights together, which we report with each.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn
from mindspore.experimental import optim

from hyper_parallel.platform.api.training_state import GroupInfo, ParameterState, numeric_options
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.transport.arrays import DTYPES
from hyper_parallel.transport.wire import Json

_KINDS = {
    **dict.fromkeys(("Adam", "AdamW", "AdamWeightDecay", "AdamOffload", "LazyAdam", "FusedAdamW"), "adam"),
    **dict.fromkeys(("SGD", "Momentum"), "sgd"),
}
_KEYS = {
    "adam": {
        **dict.fromkeys(("exp_avg", "moment1", "moments1"), "exp_avg"),
        **dict.fromkeys(("exp_avg_sq", "moment2", "moments2"), "exp_avg_sq"),
        **dict.fromkeys(("max_exp_avg_sq", "vhat"), "max_exp_avg_sq"),
    },
    "sgd": dict.fromkeys(("accum", "moments", "momentum_buf"), "momentum_buffer"),
}
_COUNTERS = ("global_step", "state_step", "step_t")
_COUNT_FROM_MINUS_ONE = ("mindspore.mint.optim.adamw", "mindspore.mint.optim.fused_adamw")
_NOT_STATE = ("parameters", "_parameters", "params", "group_params", "learning_rate", "group_lr", "lrs", "momentum")
_PROGRESS = ("last_epoch", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter", "wait")
_memory = MindSporeMemory()


class MindSporeOptimizer:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._weights: list[Tensor] = list(optimizer.parameters)
        self._index = {id(weight): index for index, weight in enumerate(self._weights)}
        native = next(cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("mindspore."))
        self.kind = _KINDS.get(native.__name__, f"{type(optimizer).__module__}.{type(optimizer).__name__}")
        self._first_count = -1 if native.__module__ in _COUNT_FROM_MINUS_ONE else 0
        if any(isinstance(cell, (nn.Optimizer, optim.Optimizer)) for cell in optimizer.cells()):
            raise TypeError(f"{type(optimizer).__name__} wraps another optimizer, which has the state. Pass that one.")
        self._slots = {
            key: value
            for key, value in vars(optimizer).items()
            if isinstance(value, (tuple, list)) and len(value) == len(self._weights) and key not in _NOT_STATE
            if all(isinstance(item, Parameter) and id(item) not in self._index for item in value)
        }
        in_slots = {id(item) for slot in self._slots.values() for item in slot} | set(self._index)
        self._shared = {
            key: value
            for key, value in vars(optimizer)[private.PARAMETERS].items()
            if value is not None and value.size == 1 and id(value) not in in_slots and key not in _NOT_STATE
            if not key.startswith("learning_rate")
        }
        self._counter = next((key for key in _COUNTERS if key in self._shared), None)
        self._scalars = {key: _number(value) for key, value in self._shared.items()}
        if self._counter:
            self._scalars["step"] = float(self._scalars.pop(self._counter) - self._first_count)
        self._group_of = {id(weight): group for group in self._live_groups() for weight in group["params"]}

    def groups(self) -> list[tuple[list[Tensor], GroupInfo]]:
        return [
            (list(group["params"]), GroupInfo(numeric_options(group, _memory.is_tensor), frozenset(self._keys(group))))
            for group in self._live_groups()
        ]

    def set_options(self, group: int, options: Json) -> None:
        live = self._live_groups()[group]
        for key, value in options.items():
            old = live.get(key)
            if isinstance(old, Parameter):
                _fill(old, value)
            elif isinstance(old, Tensor):
                live[key] = Tensor(value, old.dtype)
            else:  # its kernels refuse an int for a float
                live[key] = float(value) if isinstance(old, float) else value

    def state(self, parameter: Tensor) -> ParameterState[Tensor]:
        index = self._index[id(parameter)]
        if self.kind == "sgd" and "stat" in self._slots and _number(self._slots["stat"][index]):
            return ParameterState({}, self._scalars)  # "stat" is 1 until the first step has filled the buffer
        slots = self._keys(self._group_of[id(parameter)])
        return ParameterState({key: _real(self._slots[slot][index]) for key, slot in slots.items()}, self._scalars)

    def state_dtype(self, parameter: Tensor) -> str | None:
        return _memory.dtype_name(parameter)

    def restore(self, states: list[tuple[Tensor, ParameterState[Tensor]]]) -> None:
        for parameter, state in states:
            index = self._index[id(parameter)]
            for key, slot in self._keys(self._group_of[id(parameter)]).items():
                live = _real(self._slots[slot][index])
                if key not in state.tensors:
                    _fill(live, 0)
                elif state.tensors[key] is not live:
                    _memory.write(live, state.tensors[key])
            if self.kind == "sgd" and "stat" in self._slots:
                _fill(self._slots["stat"][index], 0 if state.tensors else 1)
        if states:
            self._restore_scalars([state.scalars for _, state in states])

    def _restore_scalars(self, saved: list[dict[str, float]]) -> None:
        scalars = max(saved, key=lambda one: one.get("step", 0))
        step = scalars.get("step", 0)
        if any(one.get("step", step) != step for one in saved):
            warnings.warn(
                f"The saved parameters have had different numbers of steps, but {type(self._optimizer).__name__} "
                f"counts once for all. It goes on from {step:g}. hyper_parallel.AdamW counts for each.",
                stacklevel=2,
            )
        for key, live in self._shared.items():
            if key == self._counter:
                _fill(live, step + self._first_count)
            elif key in scalars:
                _fill(live, scalars[key])
            elif key in ("beta1_power", "beta2_power"):
                _fill(live, float(getattr(self._optimizer, key.removesuffix("_power"))) ** step)

    def _live_groups(self) -> list[Json]:
        optimizer = self._optimizer
        if isinstance(optimizer, optim.Optimizer):
            return list(optimizer.param_groups)
        # The `nn` optimizers fix all else when they are built. A schedule among them follows the step.
        rates = optimizer.learning_rate if optimizer.is_group_lr else [optimizer.learning_rate] * len(self._weights)
        groups: dict[int, Json] = {}
        for weight, rate in zip(self._weights, rates):
            options = {"lr": rate} if isinstance(rate, Parameter) else {}
            groups.setdefault(id(rate), {"params": [], **options})["params"].append(weight)
        return list(groups.values())

    def _keys(self, group: Json) -> dict[str, str]:
        """The slots that this group uses, by their keys in a checkpoint."""
        if self.kind not in _KEYS:
            return {slot: slot for slot in self._slots}
        keys = {_KEYS[self.kind][slot]: slot for slot in self._slots if slot in _KEYS[self.kind]}
        if not group.get("amsgrad", getattr(self._optimizer, "use_amsgrad", False)):
            keys.pop("max_exp_avg_sq", None)
        if self.kind == "sgd" and not float(group.get("momentum", getattr(self._optimizer, "momentum", 0))):
            keys.clear()
        return keys


class MindSporeTrainingState:
    def optimizer(self, optimizer: object) -> MindSporeOptimizer | None:
        return MindSporeOptimizer(optimizer) if isinstance(optimizer, (nn.Optimizer, optim.Optimizer)) else None

    def scheduler_state(self, scheduler: object) -> Json | None:
        if not any(cls.__module__ == optim.lr_scheduler.__name__ for cls in type(scheduler).__mro__):
            return None
        own = vars(scheduler)
        state: Json = {key: _number(own[key]) for key in _PROGRESS if key in own}
        if "last_epoch" in state:
            state["last_epoch"] = int(state["last_epoch"])
        if private.INNER_SCHEDULERS in own:
            state[private.INNER_SCHEDULERS] = [self.scheduler_state(inner) for inner in own[private.INNER_SCHEDULERS]]
        return state

    def restore_scheduler(self, scheduler: Any, state: Json) -> None:
        own = vars(scheduler)
        for inner, inner_state in zip(own.get(private.INNER_SCHEDULERS, ()), state.get(private.INNER_SCHEDULERS, ())):
            self.restore_scheduler(inner, inner_state)
        for key in _PROGRESS:
            if key in own and key in state:
                if isinstance(own[key], Parameter):
                    _fill(own[key], state[key])
                else:
                    own[key] = Tensor(state[key], own[key].dtype) if isinstance(own[key], Tensor) else state[key]
        if "base_lrs" in own:
            own["base_lrs"] = [group["initial_lr"] for group in scheduler.optimizer.param_groups]


def _real(parameter: Any) -> Tensor:
    """The same Parameter, after its initializer has run."""
    if parameter.has_init:
        parameter.init_data()
    tensor: Tensor = parameter
    return tensor


def _number(value: Any) -> float:
    if isinstance(value, Tensor):
        first = _memory.alias(_real(value) if isinstance(value, Parameter) else value, (1,))
        value = _memory.to_numpy(first).item()
    number: float = value
    return number


def _fill(parameter: Tensor, value: float) -> None:
    array = np.full(parameter.shape, value, DTYPES[_memory.dtype_name(parameter)])
    _memory.write(_real(parameter), _memory.host_tensor(array))
