"""The guards of `honesty`, for parameters that a style has split and `fully_shard` has not taken."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from hyper_parallel.dtensor import DTensor
from hyper_parallel.dtensor.guarding import AFTER_SPLIT
from hyper_parallel.dtensor.intercept import arounds_of, intercept
from hyper_parallel.dtensor.layout import layout_of, set_layout
from hyper_parallel.fsdp.honesty import guard_initializers, install_guards, load_value, write_part
from hyper_parallel.fsdp.parameter import sharded_parameter_of
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Module, Tensor
from hyper_parallel.platform.common.walk import named_modules

_UNSETTLED = "_hyper_parallel_unsettled"  # on a module: the parameters that its next forward must start watching


class _Keeper:
    def __init__(self, module: Module) -> None:
        self._module = module

    def parameters(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._table.items() if p is not None and _is_ours(p)}

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        parameters = self.parameters()
        self._table.update(dict.fromkeys(parameters))
        try:
            yield
        finally:
            self._table.update(parameters)

    def state(self, name: str) -> DTensor:
        parameter = self.parameters()[name]
        layout = layout_of(parameter)
        assert layout is not None
        return DTensor(layout.trim(parameter), layout)

    def load(self, name: str, value: object) -> None:
        load_value(self.parameters()[name], value)

    def replace(self, name: str, data: Tensor, is_empty: bool) -> None:
        platform, parameter = get_platform(), self.parameters()[name]
        if is_empty and platform.memory.device_of(data) != "meta":
            write_part(parameter, None, platform.memory.device_of(data))
            platform.guards.act_whole(parameter, True)
        else:
            platform.modules.set_data(parameter, platform.memory.contiguous(data))
        vars(self._module)[_UNSETTLED].add(name)

    @property
    def _table(self) -> dict[str, Tensor | None]:
        return get_platform().modules.parameter_table(self._module)


def _is_ours(parameter: Tensor) -> bool:
    layout = layout_of(parameter)
    return bool(layout and any(s.dim is not None for s in layout.splits) and not sharded_parameter_of(parameter))


def _guard_tree(root: Module) -> None:
    install_guards()
    modules = get_platform().modules
    for _, module in named_modules(modules, root):
        if module is root or any(p is not None and layout_of(p) for _, p in modules.parameter_table(module).items()):
            _guard(module)


def _guard(module: Module) -> None:
    platform, state, keeper = get_platform(), vars(module), _Keeper(module)
    state[_UNSETTLED] = set(keeper.parameters())
    # Not sooner than the first forward: fully_shard would take a hook for the user's, and gather its gradient.
    if state[_UNSETTLED] and platform.modules.stores_gradients and _settling not in arounds_of(module):
        intercept(module, _settling)
    if "__deepcopy__" not in state:
        before = set(state)
        platform.guards.guard_module(module, keeper)
        guard_initializers(module)
        state["__deepcopy__"] = partial(_deep_copy, module, [*state.keys() - before, "__deepcopy__"])


def _deep_copy(module: Module, guards: list[str], memo: dict[int, Any]) -> Module:
    """A plain copy would lose its parameters' layouts, and its guards would look after the original."""
    state, table_of = vars(module), get_platform().modules.parameter_table
    set_aside = {key: state.pop(key) for key in guards}
    try:
        twin = copy.deepcopy(module, memo)
    finally:
        state.update(set_aside)
    for parameter, copied in zip(table_of(module).values(), table_of(twin).values()):
        if parameter is not None and copied is not None and (layout := layout_of(parameter)):
            set_layout(copied, layout)
    _guard(twin)
    return twin


def _settling(module: Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if unsettled := vars(module)[_UNSETTLED]:
        get_platform().autograd.untraced(_settle, module, unsettled)
    return call(*args, **kwargs)


def _settle(module: Module, unsettled: set[str]) -> None:
    platform, parameters = get_platform(), _Keeper(module).parameters()
    unsettled.intersection_update(parameters)
    for name in sorted(unsettled):
        platform.guards.act_whole(parameters[name], False)
        if platform.autograd.requires_grad(parameters[name]):  # a frozen one takes no hook, so it waits
            platform.guards.watch_gradient(parameters[name], partial(_mark_later, weakref.ref(parameters[name])))
            unsettled.remove(name)


def _mark_later(parameter: weakref.ref[Tensor], grad: Tensor | None) -> None:
    platform = get_platform()
    if (alive := parameter()) is not None:
        platform.autograd.after_backward(partial(platform.guards.mark_gradients, [alive]))


AFTER_SPLIT.append(_guard_tree)
