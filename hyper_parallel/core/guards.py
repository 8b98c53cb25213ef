"""Guards a module with split parameters: its state dict, conversions, initializers and copies.

What to gather, cut and refuse is decided here and in `shards`. A backend's `guards` role only finds the moments.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from hyper_parallel.core.grads import backward_stores_gradients
from hyper_parallel.core.params import load_value, owner_of, write_part
from hyper_parallel.core.shards.answers import install_guards
from hyper_parallel.core.shards.dispatch import IN_PLAN
from hyper_parallel.core.shards.marks import act_whole, join_pipeline, mark_parameter
from hyper_parallel.core.shards.overflow import OverflowVote
from hyper_parallel.core.wrap import Method, Wrapper, wrap_forward, wrap_method, wrappers_of
from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.dtensor.layout import layout_of, set_layout
from hyper_parallel.dtensor.parts import catch_up
from hyper_parallel.platform import Module, Tensor, autograd, guards, memory, modules
from hyper_parallel.platform.common.walk import named_modules, named_parameters

# The methods that read a weight's shape to initialise it, Hugging Face's included.
_INITIALIZERS = (
    "apply",
    "reset_parameters",
    "_reset_parameters",
    "init_weights",
    "_init_weights",
    "initialize_weights",
    "resize_token_embeddings",
)

ON_SPLIT: list[Callable[[Module], None]] = []  # called with each module that a plan has laid out
_UNSETTLED = "_hyper_parallel_unsettled"  # on a module: the parameters that its next forward must start watching


class _StateDictHooks:
    """Does for the split parameters of one module what the framework does for the others."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def parameters(self) -> dict[str, Tensor]:
        table = modules.parameter_table(self._module)
        return {name: p for name, p in table.items() if p is not None and _is_cut(p)}

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        table, parameters = modules.parameter_table(self._module), self.parameters()
        table.update(dict.fromkeys(parameters))
        try:
            yield
        finally:
            table.update(parameters)

    def state(self, name: str, as_whole: bool = False) -> DTensor | Tensor:
        parameter = self.parameters()[name]
        layout = layout_of(parameter)
        assert layout is not None
        catch_up(parameter)
        state = DTensor(layout.trim(parameter), layout)
        return state.full_tensor() if as_whole else state

    def load(self, name: str, value: object) -> None:
        load_value(self.parameters()[name], value)

    def replace(self, name: str, data: Tensor, is_empty: bool) -> None:
        parameter = self.parameters()[name]
        owner, device = owner_of(parameter), memory.device_of(data)
        if is_empty and device != "meta":
            write_part(parameter, None, device)
            act_whole(parameter, True)
            if owner:
                owner.acts_full = True
        else:
            modules.set_data(parameter, memory.contiguous(data))
            if owner:
                owner.replaced(parameter, was_deferred=False)
        vars(self._module)[_UNSETTLED].add(name)


def guard_split(root: Module) -> None:
    """After a style has laid out parameters in `root` or below it."""
    for _, module in named_modules(modules, root):
        vars(module)[IN_PLAN] = True
        if module is root or any(p is not None and layout_of(p) for _, p in modules.parameter_table(module).items()):
            guard_module(module)
    for listener in ON_SPLIT:
        listener(root)


def guard_module(module: Module) -> None:
    install_guards()
    state, hooks = vars(module), _StateDictHooks(module)
    state[_UNSETTLED] = set(_unowned(module))
    for parameter in hooks.parameters().values():
        mark_parameter(parameter)
    # Not sooner than the first forward: fully_shard would take a hook for the user's, and gather its gradient.
    if state[_UNSETTLED] and backward_stores_gradients() and _settling not in wrappers_of(module):
        wrap_forward(module, _settling)
    guard_initializers(module)
    if "__deepcopy__" not in state:
        before = set(state)
        guards.guard_module(module, hooks)
        state["__deepcopy__"] = partial(_deep_copy, module, [*state.keys() - before, "__deepcopy__"])


def styles_of(module: Module) -> list[Wrapper]:
    """Its wrappers that may change what it computes."""
    return [wrapper for wrapper in wrappers_of(module) if wrapper is not _settling]


def guard_stages(parameters: Sequence[Sequence[Tensor]], stages: OverflowVote) -> None:
    """After a step of a pipeline, given each local stage's parameters: one overflow must stop all stages."""
    install_guards()
    # MindSpore's tools know gradients by the list that they are in.
    together = [parameter for own in parameters for parameter in own]
    join_pipeline(together, stages)
    for own in [*parameters, together] if len(parameters) > 1 else parameters:
        guards.mark_gradients(own)
    stages.end_step(together)


def guard_initializers(module: Module) -> None:
    for name in _INITIALIZERS:
        if callable(getattr(type(module), name, None)) and name not in vars(module):
            wrap_method(module, name, _initializing)


def _initializing(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
    with as_full_tensors(module):
        return call(*args, **kwargs)


@contextlib.contextmanager
def as_full_tensors(module: Module) -> Iterator[None]:
    """Inside, a split parameter has its whole shape, and what is written to it lands on the right ranks."""
    install_guards()
    split = [p for _, p in named_parameters(modules, module) if layout_of(p) is not None]
    switched = [parameter for parameter in split if not act_whole(parameter, True)]
    try:
        yield
    finally:
        for parameter in switched:
            owner = owner_of(parameter)
            act_whole(parameter, owner is not None and owner.acts_full)


def _is_cut(parameter: Tensor) -> bool:
    layout = layout_of(parameter)
    return layout is not None and layout.is_split


def _unowned(module: Module) -> dict[str, Tensor]:
    return {name: p for name, p in _StateDictHooks(module).parameters().items() if owner_of(p) is None}


def _deep_copy(module: Module, added: list[str], memo: dict[int, object]) -> Module:
    """A plain copy would lose its parameters' layouts, and its guards would look after the original."""
    state, table_of = vars(module), modules.parameter_table
    set_aside = {key: state.pop(key) for key in added}
    try:
        twin = copy.deepcopy(module, memo)
    finally:
        state.update(set_aside)
    for parameter, copied in zip(table_of(module).values(), table_of(twin).values()):
        if parameter is not None and copied is not None and (layout := layout_of(parameter)):
            set_layout(copied, layout)
    guard_module(twin)
    return twin


def _settling(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
    if unsettled := vars(module)[_UNSETTLED]:
        autograd.untraced(_settle, module, unsettled)
    return call(*args, **kwargs)


def _settle(module: Module, unsettled: set[str]) -> None:
    parameters = _unowned(module)
    unsettled.intersection_update(parameters)
    for name in sorted(unsettled):
        act_whole(parameters[name], False)
        if autograd.requires_grad(parameters[name]):  # a frozen one takes no hook, so it waits
            guards.watch_gradient(parameters[name], partial(_mark_later, weakref.ref(parameters[name])))
            unsettled.remove(name)


def _mark_later(parameter: weakref.ref[Tensor], grad: Tensor | None) -> None:
    if (alive := parameter()) is not None:
        autograd.after_backward(partial(guards.mark_gradients, [alive]))
