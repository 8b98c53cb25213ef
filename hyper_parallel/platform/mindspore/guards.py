"""Guards on MindSpore."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from mindspore import Tensor

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.api.guards import Keeper, Layouts
from hyper_parallel.platform.common.state_guard import guard_state
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.shard_parameter import ACTS_WHOLE, Shard


class MindSporeGuards:
    def install(self, layouts: Layouts[Tensor]) -> None:
        Shard.layouts = layouts

    def guard_module(self, module: Module, keeper: Keeper[Tensor]) -> None:
        guard_state(module, keeper, private.SAVE_STATE, private.LOAD_STATE)

    def is_compiled_whole(self, module: Module) -> bool:
        return hasattr(getattr(module, "construct", None), private.JIT_MARK)

    def guard_entry(self, wrapper: Callable[..., Any]) -> None:
        vars(wrapper).update(__signature__=inspect.signature(wrapper), __wrapped__=_refuse_graph)

    def refresh(self, module: Module) -> None:
        recomputer: Any = getattr(module, private.RECOMPUTER, None)
        if hasattr(recomputer, "internal_params"):  # `Cell.recompute` differentiates with respect to these alone
            recomputer.internal_params[:] = module.trainable_params()  # type: ignore[attr-defined]

    def take_gradient_hooks(self, parameter: Tensor) -> Collection[Callable[[Tensor], Tensor | None]]:
        return list(parameter.hooks() or ())  # the shard is a new Parameter

    def watch_gradient(self, parameter: Tensor, hook: Callable[[Tensor | None], Tensor | None]) -> None:
        parameter.register_hook(hook)

    def mark_gradients(self, parameters: Sequence[Tensor]) -> None:
        pass  # it stores none

    def begin_main_grad(self, parameter: Tensor) -> Callable[[Tensor], None]:
        def add(grad: Tensor) -> None:
            earlier = vars(parameter).get("main_grad")
            # Adding makes a tensor of its own: the user may scale the one that value_and_grad returns.
            vars(parameter)["main_grad"] = grad + (0.0 if earlier is None else earlier)

        return add

    def act_whole(self, parameter: Tensor, is_on: bool) -> bool:
        was_on = bool(vars(parameter).get(ACTS_WHOLE))
        vars(parameter)[ACTS_WHOLE] = is_on
        return was_on


def _refuse_graph(self: object, *args: object, **kwargs: object) -> None:
    """The compiler reads the source of the function that a wrapper says it wraps."""
    raise RuntimeError("A sharded Cell cannot be compiled by jit or GRAPH_MODE. Call it in PyNative mode.")
