"""Guards on torch."""

from __future__ import annotations

import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.api.guards import Layouts, StateDictHooks
from hyper_parallel.platform.common.backend import guard_state, refuse_unless_elementwise
from hyper_parallel.platform.torch import private, shard_grad, whole_parameter
from hyper_parallel.platform.torch.shard_grad import ShardGrad

_PARTS = "hyper_parallel_parts"  # in a parameter group, and so in the optimizer's state_dict


class TorchGuards:
    def install(self, layouts: Layouts[Tensor]) -> None:
        whole_parameter.WholeParameter.layouts = shard_grad.ShardGrad.layouts = layouts
        private.foreach_types.extend((shard_grad.ShardGrad, shard_grad.MainGradParameter))
        private.optimizer_foreach_types.append(shard_grad.MainGradParameter)
        StepGuard(layouts).register()

    def guard_module(self, module: Module, keeper: StateDictHooks[Tensor]) -> None:
        guard_state(module, keeper, private.SAVE_STATE, private.LOAD_STATE)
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
        shard_grad.mark(parameters)

    def begin_main_grad(self, parameter: Tensor) -> Callable[[Tensor], None]:
        return shard_grad.begin_main_grad(parameter)

    def act_whole(self, parameter: Tensor, is_on: bool) -> bool:
        return whole_parameter.switch(parameter, is_on)


class StepGuard:
    """Watches every optimizer step for sharded parameters."""

    def __init__(self, layouts: Layouts[Tensor]) -> None:
        self._layouts = layouts
        self._checked: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._unmarked: weakref.WeakKeyDictionary[Optimizer, list[Tensor]] = weakref.WeakKeyDictionary()

    def register(self) -> None:
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    def _before(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._layouts.before_step(lambda: parameters)
        split = [parameter for parameter in parameters if self._layouts.of(parameter) is not None]
        if split and self._checked.get(optimizer) != (len(split), id(optimizer.state)):
            refuse_unless_elementwise(optimizer)
            for group in optimizer.param_groups:
                self._claim(optimizer, group)
            self._cut_state(optimizer, split)
            self._checked[optimizer] = len(split), id(optimizer.state)
        if type(optimizer).__module__.startswith("torch.optim."):
            # These take no norms, and the subclass would cost them a few microseconds an op.
            grads: list[Any] = [grad for parameter in split if type(grad := parameter.grad) is ShardGrad]
            for grad in grads:
                grad.__class__ = Tensor
            self._unmarked.setdefault(optimizer, []).extend(grads)

    def _after(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        for grad in self._unmarked.pop(optimizer, ()):
            grad.__class__ = ShardGrad

    def _claim(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        """Shards have one shape on all ranks, so a state_dict that the first rank saved would load on any."""
        split = [(p, layout) for p in group["params"] if (layout := self._layouts.of(p)) is not None]
        parts = f"{zlib.crc32(' '.join(self._layouts.place(layout) for _, layout in split).encode()):08x}"
        if group.get(_PARTS, parts) != parts and any(
            isinstance(value, Tensor) and value.ndim and value.shape != self._layouts.shape(layout)
            for parameter, layout in split
            for value in optimizer.state.get(parameter, {}).values()
        ):
            raise RuntimeError(
                f"This {type(optimizer).__name__} was loaded with the state of another rank's shards: an optimizer's "
                "state_dict holds only one rank's part. Use hyper_parallel.save_checkpoint and load_checkpoint, or "
                "keep a file for each rank."
            )
        group[_PARTS] = parts

    def _cut_state(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """An optimizer that was built or loaded for whole parameters holds whole state."""
        for parameter in parameters:
            layout, state = self._layouts.of(parameter), optimizer.state.get(parameter, {})
            with private.disable_subclasses():
                stored_shape = parameter.shape
            for key, value in state.items():
                if (
                    key != "step"
                    and isinstance(value, Tensor)
                    and stored_shape != value.shape == self._layouts.shape(layout)
                ):
                    state[key] = self._layouts.cut(value, layout, parameter)
