"""Guards on torch."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.api.guards import Layouts, StateDictHooks
from hyper_parallel.platform.common.backend import act_whole, guard_state
from hyper_parallel.platform.torch import main_grad, private, shards
from hyper_parallel.platform.torch.step_guard import StepGuard, whole_state_is_wanted


class TorchGuards:
    def install(self, layouts: Layouts[Tensor]) -> None:
        shards.Shard.layouts = layouts
        private.foreach_types.extend((shards.Shard, main_grad.MainGradParameter))
        private.optimizer_foreach_types.append(main_grad.MainGradParameter)
        StepGuard(layouts).register()
        nn.modules.module.register_module_module_registration_hook(_refuse_replicating)

    def intercept(self, tensor: Tensor, is_on: bool) -> None:
        shards.intercept(tensor, is_on)

    def unguarded(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = private.disable_subclasses()
        return context

    def guard_module(self, module: Module, keeper: StateDictHooks[Tensor]) -> None:
        guard_state(module, keeper, private.SAVE_STATE, private.LOAD_STATE, whole_state_is_wanted)
        native = getattr(module, private.CONVERT)

        def convert(function: Callable[[Tensor], Tensor], *args: object, **kwargs: object) -> object:
            # torch would make new parameters of those that leave meta, and so split ties and lose optimizers.
            with keeper.hidden():
                result = native(function, *args, **kwargs)
            for name, parameter in keeper.parameters().items():
                with torch.no_grad(), private.disable_subclasses():
                    old, grad = parameter.detach(), parameter.grad
                    new = function(old)
                    is_empty = old.is_meta or "to_empty" in getattr(function, "__qualname__", "")
                    grad = None if grad is None or is_empty else function(grad)
                if new is not old:
                    parameter.grad = None
                    keeper.replace(name, new, is_empty)
                    parameter.grad = grad
                    self.mark_gradients([parameter])
            return result

        vars(module)[private.CONVERT] = convert

    def is_compiled_whole(self, module: Module) -> bool:
        return isinstance(module, torch.jit.ScriptModule)

    def guard_entry(self, wrapper: Callable[..., Any]) -> None:
        pass  # torch.compile leaves the engine's calls out of its graphs

    def refresh(self, module: Module) -> None:
        pass  # sharding keeps the objects

    def take_gradient_hooks(self, parameter: Tensor) -> Collection[Callable[[Tensor], Tensor | None]]:
        hooks: dict[int, Callable[[Tensor], Tensor | None]] | None = getattr(parameter, private.GRADIENT_HOOKS)
        if not hooks:
            return ()
        setattr(parameter, private.GRADIENT_HOOKS, OrderedDict())
        return hooks.values()  # live, so that the hooks' handles can still remove them

    def watch_gradient(self, parameter: Tensor, hook: Callable[[Tensor | None], Tensor | None]) -> None:
        with private.disable_subclasses():
            handle = parameter.register_hook(hook)  # type: ignore[no-untyped-call]
            # Ours must see the gradient before any of the user's has changed it.
            hooks = getattr(parameter, private.GRADIENT_HOOKS)
            for key in [key for key in hooks if key != handle.id]:
                hooks[key] = hooks.pop(key)

    def mark_gradients(self, parameters: Sequence[Tensor]) -> None:
        shards.mark_gradients(parameters)

    def begin_main_grad(self, parameter: Tensor) -> Callable[[Tensor], None]:
        return main_grad.begin_main_grad(parameter)

    def act_whole(self, parameter: Tensor, is_on: bool) -> bool:
        return act_whole(parameter, is_on)


def _refuse_replicating(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A wrapper with a process group, such as DistributedDataParallel, makes its ranks' parameters equal."""
    distributed, group = sys.modules.get(private.C10D), vars(parent).get("process_group")
    if child is not None and name == "module" and distributed and isinstance(group, distributed.ProcessGroup):
        ranks, ignored = distributed.get_process_group_ranks(group), vars(parent).get("parameters_to_ignore", ())
        for key, parameter in child.named_parameters():
            if key not in ignored:
                shards.Shard.layouts.refuse_mixing(parameter, ranks, f"{type(parent).__name__}, on '{key}',")
