"""Guards on torch."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.api.guards import Keeper, Layouts
from hyper_parallel.platform.common.state_guard import guard_state
from hyper_parallel.platform.torch import main_grad, private, shard_grad, whole_parameter
from hyper_parallel.platform.torch.step_guard import StepGuard


class TorchGuards:
    def install(self, layouts: Layouts[Tensor]) -> None:
        self._layouts = whole_parameter.WholeParameter.layouts = shard_grad.ShardGrad.layouts = layouts
        private.foreach_types.extend((shard_grad.ShardGrad, main_grad.MainGradParameter))
        private.optimizer_foreach_types.append(main_grad.MainGradParameter)
        StepGuard(layouts).register()

    def guard_module(self, module: Module, keeper: Keeper[Tensor]) -> None:
        guard_state(module, keeper, private.SAVE_STATE, private.LOAD_STATE)
        native = getattr(module, private.CONVERT)

        def convert(function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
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
        shard_grad.mark(parameters)

    def begin_main_grad(self, parameter: Tensor) -> Callable[[Tensor], None]:
        return main_grad.begin(parameter)

    def act_whole(self, parameter: Tensor, is_on: bool) -> bool:
        return whole_parameter.switch(parameter, is_on)
