"""What PEFT adds to a model that is sharded already. It has to be whole."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from hyper_parallel.core.params import shadowed
from hyper_parallel.core.shards.dispatch import IN_PLAN
from hyper_parallel.core.state_dict import full_state_dict
from hyper_parallel.core.wrap import Method, wrap_call, wrap_forward, wrappers_of
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.errors import UsageError
from hyper_parallel.fsdp.module import own_class, state_of
from hyper_parallel.integrations.sharded import axes_around, is_sharded, outer_units, refuse_stages
from hyper_parallel.models.huggingface.adapter import adapter_tensors
from hyper_parallel.platform import modules

_WITHOUT_STAGES = "Call save_pretrained, and load the adapter into a model without that axis."


def add_adapter(call: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
    if (axes := axes_around(model)) and axes.tp and any(map(layout_of, adapter_tensors(model))):
        raise UsageError(
            "An adapter cannot join others that tp has split, and DPOTrainer adds one as its reference. Add all "
            "adapters before parallelize or all after it, or give the trainer the model unsplit, with mesh=."
        )
    call(model, *args, **kwargs)


def unload(call: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What takes the place of one of PEFT's modules also takes over what we had put around that."""
    refuse_stages(tuner, "Merging or unloading adapters", _WITHOUT_STAGES)
    styled = {name: module for name, module in tuner.model.named_modules() if wrappers_of(module)}
    model = call(tuner, *args, **kwargs)
    for name, module in model.named_modules():
        for wrapper in wrappers_of(styled[name]) if styled.get(name, module) is not module else ():
            wrap_forward(module, wrapper)
    for unit in outer_units(model):  # that of PEFT's model holds the embeddings and the head
        wrap_call(model, partial(_within, unit.modules[0]))
    return model


def merge(call: Callable[..., None], tuner: Any, /, *args: Any, **kwargs: Any) -> None:
    refuse_stages(tuner, "Merging adapters", _WITHOUT_STAGES)
    call(tuner, *args, **kwargs)


def _within(wrapper: Any, model: Any, call: Method, /, *args: Any, **kwargs: Any) -> Any:
    return state_of(wrapper)(wrapper, call, *args, **kwargs)


def update(call: Callable[..., None], wrapper: Any, /, adapter_name: str, tied_module: Any = None, **more: Any) -> None:
    """Around `ModulesToSaveWrapper.update`, which copies one of `modules_to_save` unless the copy is there."""
    original = wrapper.original_module
    if tied_module is None and adapter_name not in wrapper.modules_to_save and is_sharded(original):
        wrapper.modules_to_save[adapter_name] = _whole_copy(original)
    call(wrapper, adapter_name, tied_module, **more)


@contextlib.contextmanager
def adapted(call: object, wrapper: Any, /, active_adapters: list[str]) -> Iterator[None]:
    """LoRA on a bare weight, such as fused experts. PEFT would swap the shard out in each forward."""
    weight = wrapper.get_param()
    for name in filter(wrapper.lora_A.__contains__, active_adapters):
        weight = weight + wrapper.get_delta_weight(name).to(weight.dtype)
    with shadowed([(wrapper.get_base_layer(), wrapper.parameter_name)], [weight]):
        yield


def get_param(call: Callable[..., Any], wrapper: Any, /) -> Any:
    """Outside a forward, PEFT reads only its shape, dtype and device."""
    if (layout := layout_of(weight := call(wrapper))) is None:
        return weight
    if wrappers_of(wrapper.get_base_layer()):
        raise UsageError(
            f"An adapter cannot change {wrapper.parameter_name} of experts that tp or ep has dealt out. Name the "
            "layers to adapt by their full names, so that PEFT leaves the experts alone."
        )
    return torch.zeros((), dtype=weight.dtype, device=weight.device).expand(layout.shape)


def _whole_copy(root: Any) -> Any:
    if any(IN_PLAN in vars(module) or wrappers_of(module) for module in root.modules()):
        raise UsageError(
            f"modules_to_save would copy a {type(root).__name__} that takes part in tensor, context or expert "
            "parallelism. Call get_peft_model first, and then parallelize."
        )
    wholes = full_state_dict(root)
    memo: dict[int, Any] = {id(module): object.__new__(own_class(type(module))) for module in root.modules()}
    for name, parameter in root.named_parameters():
        memo[id(parameter)] = torch.nn.Parameter(wholes[name].to(parameter.device), parameter.requires_grad)
    for module in root.modules():
        table = modules.parameter_table(module)
        memo[id(table)] = {name: memo.get(id(parameter)) for name, parameter in table.items()}
    for module in root.modules():
        own = {key: value for key, value in vars(module).items() if not _is_guard(module, key)}
        vars(memo[id(module)]).update(copy.deepcopy(own, memo))
    return memo[id(root)]


def _is_guard(module: Any, key: str) -> bool:
    """Ours are notes, and methods set on the object."""
    return key.startswith("_hyper_parallel") or key == "__deepcopy__" or callable(getattr(type(module), key, None))
