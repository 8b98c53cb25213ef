"""Guards on MindSpore."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

from mindspore import Tensor

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.api.guards import Layouts, StateDictHooks
from hyper_parallel.platform.common.backend import DRAW_COUNTERS, act_whole, guard_state
from hyper_parallel.platform.mindspore import gradient_owners, jit_guard, optimizer_guard, private, shards, tools


class MindSporeGuards:
    def install(self, layouts: Layouts[Tensor]) -> None:
        shards.Shard.layouts = layouts
        tools.install(lambda module: self.refresh(module))
        optimizer_guard.install()
        jit_guard.install()
        DRAW_COUNTERS.append(private.OP_SEEDS)

    def intercept(self, tensor: Tensor, is_on: bool) -> None:
        shards.intercept(tensor, is_on)

    def unguarded(self) -> AbstractContextManager[object]:
        return shards.unguarded

    def guard_module(self, module: Module, keeper: StateDictHooks[Tensor]) -> None:
        guard_state(module, keeper, private.SAVE_STATE, private.LOAD_STATE)
        jit_guard.outdate_graphs()

    def is_compiled_whole(self, module: Module) -> bool:
        return hasattr(getattr(module, "construct", None), private.JIT_MARK)

    def guard_entry(self, wrapper: Callable[..., Any]) -> None:
        vars(wrapper).update(__signature__=inspect.signature(wrapper), __wrapped__=_refuse_graph)

    def refresh(self, module: Module) -> None:
        recomputer: object = getattr(module, private.RECOMPUTER, None)
        if hasattr(recomputer, "internal_params"):  # `Cell.recompute` differentiates with respect to these alone
            recomputer.internal_params[:] = module.trainable_params()  # type: ignore[attr-defined]

    def take_gradient_hooks(self, parameter: Tensor) -> Collection[Callable[[Tensor], Tensor | None]]:
        return list(parameter.hooks() or ())  # the shard is a new Parameter

    def watch_gradient(self, parameter: Tensor, hook: Callable[[Tensor | None], Tensor | None]) -> None:
        parameter.register_hook(hook)

    def mark_gradients(self, parameters: Sequence[Tensor]) -> None:
        gradient_owners.expect_gradients(parameters)
        gradient_owners.note_held_gradients(parameters)

    def begin_main_grad(self, parameter: Tensor) -> Callable[[Tensor], None]:
        def add(grad: Tensor) -> None:
            earlier = vars(parameter).get("main_grad")
            # Adding makes a tensor of its own: the user may scale the one that value_and_grad returns.
            vars(parameter)["main_grad"] = grad + (0.0 if earlier is None else earlier)

        return add

    def act_whole(self, parameter: Tensor, is_on: bool) -> bool:
        return act_whole(parameter, is_on)


def _refuse_graph(self: object, *args: object, **kwargs: object) -> None:
    """The compiler reads the source of the function that a wrapper says it wraps."""
    raise RuntimeError("A sharded Cell cannot be compiled by jit or GRAPH_MODE. Call it in PyNative mode.")
