"""Before version 5, only the constructor of a transformers model knows the values of its buffers."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.platform import Module, memory, modules
from hyper_parallel.platform.common.walk import named_modules


def construct_buffers(model: Module, blank: Collection[int]) -> None:
    """Fills those whose ids are given from a second build, which allocates no parameters."""
    if not any(id(one.tensor) in blank for one in named_tensors(model) if not one.is_parameter):
        return
    kinds: list[Any] = [kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")]
    if not (kinds and hasattr(kinds[0], "base_model_prefix") and hasattr(model, "config")):
        for _, child in modules.children(model):
            construct_buffers(child, blank)
        return
    with modules.deferred_parameters():
        built = dict(named_modules(modules, kinds[0](copy.deepcopy(model.config))))
    for path, module in named_modules(modules, model):
        for key, values in modules.buffer_table(built[path]).items() if path in built else ():
            buffer = modules.buffer_table(module).get(key)
            if buffer is not None and values is not None and id(buffer) in blank:
                memory.write(buffer, values)
                # RoPE keeps its first frequencies under a second name.
                vars(module).update({name: buffer for name, value in vars(built[path]).items() if value is values})
