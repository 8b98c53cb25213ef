"""Guards on MindSpore. Its tools offer no hooks, so the class of a split Parameter answers them where they touch it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType
from typing import Any, ClassVar

from mindspore import Parameter, Tensor, nn

from hyper_parallel.platform.api import Module, Shape
from hyper_parallel.platform.api.guards import Layouts, StateDictHooks
from hyper_parallel.platform.common.backend import guard_state, refuse_unless_elementwise
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory

ACTS_WHOLE = "_hyper_parallel_acts_whole"
_MEMORY = MindSporeMemory()


class Shard:
    layouts: ClassVar[Layouts[Tensor] | None] = None


@functools.cache
def shard_class(base: Any) -> type:
    """MindSpore makes the classes of parameters at run time, so ours has to be made then too."""
    if issubclass(base, Shard):
        return base  # type: ignore[no-any-return]

    def shape(self: Parameter) -> Shape:
        layouts = Shard.layouts
        return layouts.shape(layouts.of(self)) if layouts and vars(self).get(ACTS_WHOLE) else _MEMORY.shape_of(self)

    def set_data(self: Parameter, data: Any, slice_shape: bool = False) -> object:
        """Takes whole values too, and keeps the memory, which other ranks may be reading."""
        layouts = Shard.layouts
        layout = layouts and layouts.of(self)
        if not (layouts and layout and isinstance(data, Tensor)):
            return base.set_data(self, data, slice_shape)
        data = data.init_data() if data.has_init else data
        is_stored = data.shape == _MEMORY.shape_of(self) and not self.has_init
        if data.shape == layouts.shape(layout) and (vars(self).get(ACTS_WHOLE) or not is_stored):
            layouts.load(self, data, layout)
        elif is_stored:
            _MEMORY.write(self, data)
        else:
            raise ValueError(f"'{self.name}' has shape {layouts.shape(layout)}, so it cannot take {data.shape}.")
        return self

    def clone(self: Parameter, init: object = "same") -> object:
        """Optimizers make their state with it."""
        for frame in _callers():
            if isinstance(caller := frame.f_locals.get("self"), (nn.Optimizer, private.ExperimentalOptimizer)):
                refuse_unless_elementwise(caller)
        return base.clone(self, init)

    def init_data(self: Parameter, *args: object, **kwargs: object) -> object:
        _refuse_saving(self)
        return base.init_data(self, *args, **kwargs)

    def cache_enable(self: Parameter) -> object:
        _refuse_saving(self)
        return base.cache_enable.fget(self)

    members = {
        "shape": property(shape),
        "set_data": set_data,
        "clone": clone,
        "init_data": init_data,
        "cache_enable": property(cache_enable, base.cache_enable.fset),
    }
    return type(base)("Parameter", (base, Shard), members)  # type: ignore[no-any-return]


def _refuse_saving(parameter: Parameter) -> None:
    """`save_checkpoint` reads `cache_enable` of a Cell's parameters, and calls `init_data` on any others."""
    if next(_callers(skip=3)).f_globals.get("__name__") == private.SERIALIZATION:
        raise RuntimeError(
            f"mindspore.save_checkpoint would store this rank's shard of '{parameter.name}' as the whole. Use "
            "hyper_parallel.save_checkpoint, or save Parameters made from hyper_parallel.full_state_dict(model)."
        )


def _callers(skip: int = 1, most: int = 8) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    for depth in range(skip + most):
        if frame is None:
            return
        if depth >= skip:
            yield frame
        frame = frame.f_back


class MindSporeGuards:
    def install(self, layouts: Layouts[Tensor]) -> None:
        Shard.layouts = layouts

    def guard_module(self, module: Module, keeper: StateDictHooks[Tensor]) -> None:
        guard_state(module, keeper, private.SAVE_STATE, private.LOAD_STATE)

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
