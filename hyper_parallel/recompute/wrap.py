"""Turns recompute on and off for modules, in place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from hyper_parallel.platform import get_platform, platform_for
from hyper_parallel.platform.api import Module, Platform
from hyper_parallel.platform.common import replay
from hyper_parallel.platform.common.walk import named_modules, named_parameters
from hyper_parallel.recompute import hugging_face
from hyper_parallel.recompute.frame import FirstRun, Frame, Replay
from hyper_parallel.recompute.selective import costly_layers

M = TypeVar("M")

MODES = ("off", "full", "selective")
_KEY = "_hyper_parallel_recompute"
_LISTS = frozenset({"ModuleList", "ModuleDict", "CellList", "CellDict"})
_CHAINS = frozenset({"Sequential", "SequentialCell"})


def checkpoint_wrapper(module: M, *, swap_inputs: bool = False, selective: bool = False) -> M:
    """Make `module` drop its activations and compute them again in backward. Returns the same module.

    With `swap_inputs`, the inputs that it has to keep wait in host memory. With `selective`, the outputs of its
    linear layers and convolutions are kept, and only the rest runs again. A second call replaces the options.
    """
    platform = platform_for(module)
    _check_flags(swap_inputs=swap_inputs, selective=selective)
    if _is_one_of(module, _LISTS):
        raise TypeError(
            f"A {type(module).__name__} is never called, so it cannot be recomputed. Wrap each of its entries, or use "
            "apply_activation_checkpointing."
        )
    block = _block(platform, module, swap_inputs, selective)
    if hugging_face.is_layer(module):
        hugging_face.route(module, block)
    else:
        _forward_of(platform, module).block = block
    return module


def apply_activation_checkpointing(model: M, mode: str = "full", *, swap_inputs: bool = False) -> M:
    """Recompute each block of `model`: "full", "selective", or "off" to undo either. Returns the same model.

    The blocks are the entries of the model's outermost lists of modules, or else its children.
    """
    platform = platform_for(model)
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"Unknown activation checkpointing mode {mode!r}. Use 'full', 'selective' or 'off'.")
    _check_flags(swap_inputs=swap_inputs)
    if mode == "off":
        if swap_inputs:
            raise ValueError("swap_inputs moves the inputs of recomputed blocks, so it needs 'full' or 'selective'.")
        _turn_off(platform, model)
        return model
    for block in list(_blocks(platform, model)) or _children(platform, model) or [model]:
        if hugging_face.has_switch(block):
            _use_switch(platform, block, swap_inputs, mode == "selective")
        else:
            checkpoint_wrapper(block, swap_inputs=swap_inputs, selective=mode == "selective")
    return model


class _Block:
    """Calls a function of a module under recompute."""

    def __init__(self, module: Module, swap_inputs: bool, selective: bool) -> None:
        self.module, self.swap_inputs, self.selective = module, swap_inputs, selective
        self.steady: dict[str, bool] = {}

    def __call__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        platform = get_platform()
        if not platform.autograd.is_recording():
            return function(*args, **kwargs)
        return platform.autograd.uncompiled(self._run, platform, function, args, kwargs)

    def _run(self, platform: Platform, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return Frame(platform, self.module, function, self.selective).run(args, kwargs, self.swap_inputs, self.steady)


class _Forward:
    """A module's forward, set on the instance. It finds the class's late, since `fully_shard` changes the class."""

    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name, self.own = module, name, vars(module).get(name)
        self.block: _Block | None = None
        self.costly = False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or functools.partial(getattr(type(self.module), self.name), self.module)

    @property
    def __func__(self) -> Callable[..., Any]:
        """MindSpore's `auto_mixed_precision` takes a forward apart as if it were a method."""

        def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            return vars(module)[_KEY](*args, **kwargs)

        return forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.block:
            return self.block(self.__wrapped__, args, kwargs)
        if self.costly and isinstance(run := replay.current_pass(), (FirstRun, Replay)):
            return get_platform().autograd.uncompiled(run.layer, self.module, self.__wrapped__, args, kwargs)
        return self.__wrapped__(*args, **kwargs)


def _forward_of(platform: Platform, module: Module) -> _Forward:
    attributes, name = vars(module), platform.modules.forward_name
    if _KEY not in attributes:
        attributes[_KEY] = attributes[name] = _Forward(module, name)
    forward: _Forward = attributes[_KEY]
    return forward


def _block(platform: Platform, module: Module, swap_inputs: bool, selective: bool) -> _Block:
    if selective:
        for layer in costly_layers(platform, module):
            _forward_of(platform, layer).costly = True
    return _Block(module, swap_inputs, selective)


def _use_switch(platform: Platform, model: Module, swap_inputs: bool, selective: bool) -> None:
    hugging_face.switch(model, True)
    for _, module in named_modules(platform.modules, model):
        if hugging_face.is_on(module):
            # torch's checkpoint knows neither option, and would update a buffer twice.
            has_buffers = any(platform.modules.buffer_table(m) for _, m in named_modules(platform.modules, module))
            if swap_inputs or selective or has_buffers:
                hugging_face.route(module, _block(platform, module, swap_inputs, selective))


def _turn_off(platform: Platform, model: Module) -> None:
    for _, module in named_modules(platform.modules, model):
        if hugging_face.has_switch(module):
            hugging_face.switch(module, False)
        elif hugging_face.is_layer(module):
            hugging_face.route(module, None)
        attributes = vars(module)
        if _KEY in attributes:
            forward: _Forward = attributes[_KEY]
            forward.block, forward.costly = None, False
            if attributes.get(forward.name) is forward:  # otherwise a later wrapper calls it
                del attributes[_KEY], attributes[forward.name]
                if forward.own:
                    attributes[forward.name] = forward.own


def _blocks(platform: Platform, module: Module) -> Iterator[Module]:
    """The entries of the outermost lists, and whole Hugging Face models, which find their own."""
    if hugging_face.has_switch(module):
        yield module
        return
    names = [name for name, _ in platform.modules.children(module)]
    is_list = _is_one_of(module, _LISTS | _CHAINS) or all(name.isdigit() for name in names)
    for child in _children(platform, module):
        if is_list and not _is_one_of(child, _LISTS):
            yield child
        else:
            yield from _blocks(platform, child)


def _children(platform: Platform, module: Module) -> list[Module]:
    modules = platform.modules
    return [child for _, child in modules.children(module) if any(named_parameters(modules, child))]


def _is_one_of(module: Module, kinds: frozenset[str]) -> bool:
    return any(kind.__name__ in kinds for kind in type(module).__mro__)


def _check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
