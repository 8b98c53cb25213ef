"""What our optimizers share: parameter groups, the checks around a step, and state that checkpoints can move."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

from hyper_parallel.core.grads import clear_gradient, stored_gradients
from hyper_parallel.core.optimizer import Optimizer
from hyper_parallel.core.shards.answers import before_step
from hyper_parallel.platform import Tensor, autograd, get_platform, guards, memory, modules
from hyper_parallel.platform.api.training_state import (
    REMAINDER,
    GroupInfo,
    OptimizerAccess,
    ParameterState,
    numeric_options,
)
from hyper_parallel.platform.common.collectives import zeros_like
from hyper_parallel.transport.arrays import HALF_DTYPES
from hyper_parallel.transport.wire import Json

Stepped = tuple[Tensor, Tensor, Json]  # a parameter, its gradient and its state


class GroupedOptimizer(Optimizer):
    """Its state is elementwise, and laid out like the parameter."""

    _kind: ClassVar[str]
    _choices: ClassVar[tuple[str, ...]] = ()  # options that are no numbers but change the maths, so are saved too

    def __init__(self, parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]], defaults: Json) -> None:
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[int, dict[str, Any]] = {}  # by id(parameter): "step", and the tensors of its group
        self._name = type(self).__name__
        given: list[Any] = [parameters] if memory.is_tensor(parameters) else list(parameters)
        if not given:
            raise ValueError(f"{self._name} got no parameters. Pass the model's, and not an iterator that is used up.")
        for group in given if isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    @property
    def parameters(self) -> list[Tensor]:
        """Those of all groups, in the order that `step` takes their gradients."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        is_tensor = memory.is_tensor
        added = [group["params"]] if is_tensor(group["params"]) else list(group["params"])
        added = list(map(_without_name, added))
        if strays := [type(parameter).__name__ for parameter in added if not is_tensor(parameter)]:
            raise TypeError(f"{self._name} takes {get_platform().name} parameters, but got a {strays[0]}.")
        everything = [*self.parameters, *added]
        if len(set(map(id, everything))) != len(everything):
            raise ValueError(
                f"{self._name} got a parameter twice, so it would take two steps. List a tied weight once."
            )
        self.param_groups += self._completed({**group, "params": added})

    def step(
        self,
        grads: Sequence[Tensor | None] | Callable[[], Tensor] | None = None,
        closure: Callable[[], Tensor] | None = None,
    ) -> Tensor | None:
        """Update from `grads` if given, else from each parameter's `main_grad`, else from its `grad`.

        As in torch, a closure may take their place. It is called first, and its loss is returned.
        """
        if callable(grads):
            grads, closure = None, grads
        loss = None if closure is None else closure()
        parameters = self.parameters
        before_step(parameters)
        with guards.unguarded(), autograd.no_grad():
            found = self._gradients(parameters, grads)
            for group in self.param_groups:
                self._check(group)
            self._update(
                [
                    [(p, found[id(p)], self._state_of(p, group)) for p in group["params"] if id(p) in found]
                    for group in self.param_groups
                ]
            )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        with guards.unguarded():
            for parameter in self.parameters:
                grad = None if set_to_none else modules.grad(parameter)
                clear_gradient(parameter)
                if grad is not None:
                    modules.set_grad(parameter, zeros_like(grad))

    def state_dict(self) -> NoReturn:
        self._refuse("get_optimizer_state_dict(model, optimizer)", "save_checkpoint")

    def load_state_dict(self, state_dict: object) -> NoReturn:
        self._refuse("set_optimizer_state_dict(model, optimizer, state)", "load_checkpoint")

    def _refuse(self, call: str, with_files: str) -> NoReturn:
        raise NotImplementedError(
            f"{self._name}'s state goes by the names of the model's parameters, so that it fits any layout. Use "
            f"hyper_parallel.{call}, or {with_files}."
        )

    @abstractmethod
    def _completed(self, group: Json) -> list[Json]:
        """The checked groups that stand for one that the user gave."""

    @abstractmethod
    def _check(self, group: Json) -> None:
        """Also before each step, since the user may change a group."""

    @abstractmethod
    def _state_keys(self, group: Json) -> frozenset[str]: ...

    @abstractmethod
    def _update(self, stepped: list[list[Stepped]]) -> None:
        """For each group, the parameters that have a gradient."""

    def _access(self) -> OptimizerAccess[Tensor]:
        return _Access(self)

    def _gradients(self, parameters: list[Tensor], grads: Sequence[Tensor | None] | None) -> dict[int, Tensor]:
        """By id(parameter). Checked before anything changes: the kernels trust the shapes."""
        if grads is None:
            grads = stored_gradients(parameters, "Pass those that value_and_grad returned: optimizer.step(grads).")
        if len(grads) != len(parameters):
            raise ValueError(
                f"{self._name} has {len(parameters)} parameters but got {len(grads)} gradients. Pass one for each of "
                "optimizer.parameters, in that order."
            )
        for index, (parameter, grad) in enumerate(zip(parameters, grads)):
            if grad is None:
                continue
            if memory.device_of(parameter) == "meta":
                raise ValueError(f"Parameter {index} has no memory yet. Call materialize(model) first.")
            shape = memory.alias(parameter).shape
            for name, other in {"gradient": grad, **self.state.get(id(parameter), {})}.items():
                if name != "step" and other.shape != shape:
                    raise ValueError(
                        f"Parameter {index} has shape {tuple(shape)} but its {name} has "
                        f"{tuple(other.shape)}. Build the optimizer after sharding, and keep its order of parameters."
                    )
        return {id(parameter): grad for parameter, grad in zip(parameters, grads) if grad is not None}

    def _state_of(self, parameter: Tensor, group: Json) -> Json:
        if not self.state.get(id(parameter)):
            like = tuple(memory.alias(parameter).shape), state_dtype(parameter), memory.device_of(parameter)
            tensors = {key: memory.zeros(*like) for key in sorted(self._state_keys(group))}
            self.state[id(parameter)] = {"step": 0, **tensors}
        return self.state[id(parameter)]


def _without_name(given: object) -> object:
    """`named_parameters` gives pairs."""
    return given[1] if isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], str) else given


def state_dtype(parameter: Tensor) -> str:
    return "float64" if memory.dtype_name(parameter) == "float64" else "float32"


def check_not_negative(optimizer: str, group: Json, *names: str) -> None:
    for name in names:
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{optimizer}'s {name} must be a finite number, 0 or more, not {group[name]!r}.")


class _Access:
    def __init__(self, optimizer: GroupedOptimizer) -> None:
        self._optimizer, self.kind = optimizer, optimizer._kind

    def groups(self) -> list[tuple[list[Tensor], GroupInfo]]:
        keys = self._optimizer._state_keys
        return [
            (list(group["params"]), GroupInfo(self._options(group), keys(group)))
            for group in self._optimizer.param_groups
        ]

    def _options(self, group: Json) -> Json:
        choices = {key: group[key] for key in self._optimizer._choices if key in group}
        return numeric_options(group, memory.is_tensor) | choices

    def set_options(self, group: int, options: Mapping[str, Any]) -> None:
        self._optimizer.param_groups[group].update(options)

    def state(self, parameter: Tensor) -> ParameterState[Tensor]:
        state = dict(self._optimizer.state.get(id(parameter), {}))
        scalars = {"step": float(state.pop("step"))} if state else {}
        return ParameterState(state, scalars)

    def state_dtype(self, parameter: Tensor) -> str | None:
        return state_dtype(parameter)

    def restore(self, states: list[tuple[Tensor, ParameterState[Tensor]]]) -> None:
        for parameter, state in states:
            self._optimizer.state.pop(id(parameter), None)
            if state.tensors:
                self._optimizer.state[id(parameter)] = {"step": int(state.scalars.get("step", 0)), **state.tensors}
                if memory.dtype_name(parameter) not in HALF_DTYPES:
                    self._optimizer.state[id(parameter)].pop(REMAINDER, None)
