"""Hugging Face models, recognised by their classes' names so that transformers is never imported."""

from __future__ import annotations

import functools

from hyper_parallel.core.wrap import Method, Wrapper
from hyper_parallel.platform import Module

_FLAG, _FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"


def _derives_from(module: Module, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


def is_model(module: Module) -> bool:
    return _derives_from(module, "PreTrainedModel")


def has_switch(module: Module) -> bool:
    """Whether it is a model with checkpointing of its own, which knows its layers and turns their cache off."""
    return _derives_from(module, "PreTrainedModel") and bool(getattr(module, "supports_gradient_checkpointing", False))


def is_layer(module: Module) -> bool:
    return _derives_from(module, "GradientCheckpointingLayer")


def switch(model: object, on: bool) -> None:
    # Later versions of transformers say "activation".
    prefix = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if on:
        getattr(model, f"{prefix}_checkpointing_enable")({"use_reentrant": False})
    else:
        getattr(model, f"{prefix}_checkpointing_disable")()


def is_on(module: Module) -> bool:
    return bool(vars(module).get(_FLAG))


def route(module: Module, run: Wrapper | None) -> None:
    """Have a layer call this wrapper in place of torch's checkpoint, or neither."""
    vars(module)[_FLAG] = run is not None
    if run is not None:
        vars(module)[_FUNCTION] = functools.partial(_call, run, module)


def _call(run: Wrapper, module: Module, function: Method, /, *args: object, **kwargs: object) -> object:
    if isinstance(function, functools.partial):  # a layer binds its keyword arguments, which are inputs too
        function, kwargs = functools.partial(function.func, *function.args), {**function.keywords, **kwargs}
    return run(module, function, *args, **kwargs)
