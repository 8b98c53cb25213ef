"""Turns recompute on and off for modules, in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from hyper_parallel.core.wrap import (
    Args,
    Kwargs,
    Method,
    WrapSlot,
    forward_name,
    wrap_forward,
    wrap_method,
    wrappers_of,
)
from hyper_parallel.platform import Module, autograd, modules, platform_for
from hyper_parallel.platform.common import replay
from hyper_parallel.platform.common.walk import named_modules, named_parameters
from hyper_parallel.recompute import hugging_face
from hyper_parallel.recompute.frame import FirstRun, Frame, Replay
from hyper_parallel.recompute.selective import costly_layers

M = TypeVar("M")

MODES = ("off", "full", "selective")
_LISTS = frozenset({"ModuleList", "ModuleDict", "CellList", "CellDict"})
_CHAINS = frozenset({"Sequential", "SequentialCell"})


def checkpoint_wrapper(module: M, *, swap_inputs: bool = False, selective: bool = False) -> M:
    """Make `module` drop its activations and compute them again in backward. Returns the same module.

    With `swap_inputs`, the inputs that it has to keep wait in host memory. With `selective`, the outputs of its
    linear layers and convolutions are kept, and only the rest runs again. A second call replaces the options.
    """
    platform_for(module)
    _check_flags(swap_inputs=swap_inputs, selective=selective)
    if _is_one_of(module, _LISTS):
        raise TypeError(
            f"A {type(module).__name__} is never called, so it cannot be recomputed. Wrap each of its entries, or use "
            "apply_activation_checkpointing."
        )
    block = _block(module, swap_inputs, selective)
    if hugging_face.is_layer(module):
        hugging_face.route(module, block)
    else:
        wrap_forward(module, block, WrapSlot.RECOMPUTE)
    return module


def apply_activation_checkpointing(model: M, mode: str = "full", *, swap_inputs: bool = False) -> M:
    """Recompute each block of `model`: "full", "selective", or "off" to undo either. Returns the same model.

    The blocks are the entries of the model's outermost lists of modules, or else its children.
    """
    platform_for(model)
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"Unknown activation checkpointing mode {mode!r}. Use 'full', 'selective' or 'off'.")
    _check_flags(swap_inputs=swap_inputs)
    if mode == "off":
        if swap_inputs:
            raise ValueError("swap_inputs moves the inputs of recomputed blocks, so it needs 'full' or 'selective'.")
        _turn_off(model)
        return model
    for block in list(blocks_of(model, hugging_face.has_switch)) or _children(model) or [model]:
        if hugging_face.has_switch(block):
            _use_switch(block, swap_inputs, mode == "selective")
        else:
            checkpoint_wrapper(block, swap_inputs=swap_inputs, selective=mode == "selective")
    return model


class _Block:
    """The wrapper that calls a function of a module under recompute."""

    def __init__(self, swap_inputs: bool, selective: bool) -> None:
        self.swap_inputs, self.selective = swap_inputs, selective
        self.steady: dict[str, bool] = {}

    def __call__(self, module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
        return (
            autograd.uncompiled(self._run, module, call, args, kwargs)
            if autograd.is_recording()
            else call(*args, **kwargs)
        )

    def _run(self, module: Module, call: Method, args: Args, kwargs: Kwargs) -> object:
        return Frame(module, call, self.selective).run(args, kwargs, self.swap_inputs, self.steady)


def _kept_layer(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
    if isinstance(run := replay.current_pass(), (FirstRun, Replay)):
        return autograd.uncompiled(run.layer, module, call, args, kwargs)
    return call(*args, **kwargs)


def _block(module: Module, swap_inputs: bool, selective: bool) -> _Block:
    if selective:
        for layer in costly_layers(module):
            if not wrappers_of(layer, WrapSlot.RECOMPUTE):
                wrap_forward(layer, _kept_layer, WrapSlot.RECOMPUTE)
    return _Block(swap_inputs, selective)


def _use_switch(model: Module, swap_inputs: bool, selective: bool) -> None:
    hugging_face.switch(model, True)
    for _, module in named_modules(modules, model):
        if hugging_face.is_on(module):
            # torch's checkpoint knows neither option, and would update a buffer twice.
            has_buffers = any(modules.buffer_table(m) for _, m in named_modules(modules, module))
            if swap_inputs or selective or has_buffers:
                hugging_face.route(module, _block(module, swap_inputs, selective))


def _turn_off(model: Module) -> None:
    for _, module in named_modules(modules, model):
        if hugging_face.has_switch(module):
            hugging_face.switch(module, False)
        elif hugging_face.is_layer(module):
            hugging_face.route(module, None)
        wrap_method(module, forward_name(module), None, WrapSlot.RECOMPUTE)


def blocks_of(module: Module, is_block: Callable[[Module], bool] = lambda module: False) -> Iterator[Module]:
    """The entries of the outermost lists, and any module above those that `is_block`."""
    if is_block(module):
        yield module
        return
    is_list = _is_one_of(module, _LISTS | _CHAINS) or all(name.isdigit() for name, _ in modules.children(module))
    for child in _children(module):
        yield from [child] if is_list and not _is_one_of(child, _LISTS) else blocks_of(child, is_block)


def _children(module: Module) -> list[Module]:
    return [child for _, child in modules.children(module) if any(named_parameters(modules, child))]


def _is_one_of(module: Module, kinds: frozenset[str]) -> bool:
    return any(kind.__name__ in kinds for kind in type(module).__mro__)


def _check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
