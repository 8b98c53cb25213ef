"""The state of optimizers and schedulers on torch."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch
from torch import Tensor, optim

from hyper_parallel.platform.api.training_state import ADAM_KEYS, GroupInfo, ParameterState, numeric_options
from hyper_parallel.platform.torch import private
from hyper_parallel.transport.wire import Json

_SCALAR_KEYS = ("step", "mu_product", "eta", "mu")  # by shape alone, a scalar parameter's moments would look the same
# Another layout may have other groups. The first two follow from the groups' options; the rest never change.
_PER_GROUP = ("base_lrs", private.LAST_LR, "min_lrs", "max_lrs", "base_momentums", "max_momentums")


class TorchOptimizer:
    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer, cls = optimizer, type(optimizer)
        self.kind = f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
        if isinstance(optimizer, (optim.Adam, optim.AdamW)):
            self.kind = "adam"
        elif isinstance(optimizer, optim.SGD):
            self.kind = "sgd"

    def groups(self) -> list[tuple[list[Tensor], GroupInfo]]:
        return [
            (list(group["params"]), GroupInfo(numeric_options(group, torch.is_tensor), self._tensor_keys(group)))
            for group in self._optimizer.param_groups
        ]

    def set_options(self, group: int, options: Json) -> None:
        live = self._optimizer.param_groups[group]
        for key, value in options.items():
            live[key] = _assigned(live.get(key), value)

    def state(self, parameter: Tensor) -> ParameterState[Tensor]:
        state = ParameterState[Tensor]()
        for key, value in self._optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and not (value.ndim == 0 and key in _SCALAR_KEYS):
                state.tensors[key] = value
            elif isinstance(value, (Tensor, Real)):
                state.scalars[key] = value if isinstance(value, int) else float(value)
            elif value is not None:
                raise TypeError(
                    f"{type(self._optimizer).__name__} keeps a {type(value).__name__} as its state '{key}'. A "
                    "checkpoint holds tensors and numbers for each parameter: leave this optimizer out."
                )
        return state

    def state_dtype(self, parameter: Tensor) -> str | None:
        # Other optimizers may keep float32 state for 16-bit weights.
        is_builtin = self.kind in ("adam", "sgd") or self.kind.startswith("torch.")
        return str(parameter.dtype).removeprefix("torch.") if is_builtin else None

    def restore(self, states: list[tuple[Tensor, ParameterState[Tensor]]]) -> None:
        groups = {id(p): group for group in self._optimizer.param_groups for p in group["params"]}
        for parameter, state in states:
            self._optimizer.state.pop(parameter, None)
            scalars: Json = dict(state.scalars)
            if self.kind in ("adam", "sgd"):
                scalars = {"step": float(scalars.get("step", 0))} if self.kind == "adam" and state.tensors else {}
            group = groups[id(parameter)]
            device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
            dtype = torch.float32 if group.get("fused") else torch.promote_types(torch.get_default_dtype(), torch.float)
            for key, value in scalars.items():
                if key in _SCALAR_KEYS and isinstance(value, float):
                    scalars[key] = torch.tensor(value, dtype=dtype, device=device)
            if state.tensors or scalars:
                self._optimizer.state[parameter] = {**scalars, **state.tensors}

    def _tensor_keys(self, group: Json) -> frozenset[str] | None:
        if self.kind == "adam":
            return ADAM_KEYS | {"max_exp_avg_sq"} if group.get("amsgrad") else ADAM_KEYS
        if self.kind == "sgd":
            return frozenset({"momentum_buffer"} if group.get("momentum") else ())
        return None


class TorchTrainingState:
    def optimizer(self, optimizer: object) -> TorchOptimizer | None:
        return TorchOptimizer(optimizer) if isinstance(optimizer, optim.Optimizer) else None

    def scheduler_state(self, scheduler: object) -> Json | None:
        if not isinstance(scheduler, optim.lr_scheduler.LRScheduler):
            return None
        state = {key: value for key, value in scheduler.state_dict().items() if key not in _PER_GROUP}
        if not any(state.get("lr_lambdas", ())):  # plain functions, which have no state
            state.pop("lr_lambdas", None)
        if private.INNER_SCHEDULERS in state:
            state[private.INNER_SCHEDULERS] = [
                self.scheduler_state(inner) for inner in vars(scheduler)[private.INNER_SCHEDULERS]
            ]
        return state

    def restore_scheduler(self, scheduler: Any, state: Json) -> None:
        for inner, inner_state in zip(
            vars(scheduler).get(private.INNER_SCHEDULERS, ()), state.get(private.INNER_SCHEDULERS, ())
        ):
            self.restore_scheduler(inner, inner_state)
        merged, groups = scheduler.state_dict(), scheduler.optimizer.param_groups
        merged.update({key: value for key, value in state.items() if key in merged and key != private.INNER_SCHEDULERS})
        for key, option in (("base_lrs", "initial_lr"), (private.LAST_LR, "lr")):
            if key in merged and all(option in group for group in groups):
                merged[key] = [g[option].clone() if torch.is_tensor(g[option]) else g[option] for g in groups]
        scheduler.load_state_dict(merged)


def _assigned(old: Any, new: Any) -> Any:
    """A tensor, such as a learning rate in a captured graph, keeps its identity."""
    if isinstance(old, Tensor):
        return old.fill_(new)
    return tuple(map(_assigned, old, new)) if isinstance(old, (tuple, list)) else new
