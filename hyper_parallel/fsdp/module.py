"""The methods that `fully_shard` adds to a module."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from hyper_parallel.core.grads import AVERAGED_OVER, Totals
from hyper_parallel.core.params import HeldWeights
from hyper_parallel.core.wrap import WrapSlot, wrap_forward, wrap_method
from hyper_parallel.fsdp.collectives import DEFERRING
from hyper_parallel.fsdp.gathered import HeldLeaves, gathering
from hyper_parallel.fsdp.param_group import FSDPParamGroup
from hyper_parallel.fsdp.state import FSDPState
from hyper_parallel.platform import Module, modules, platform_for
from hyper_parallel.platform.common.walk import named_modules

ON_SHARDED: list[Callable[[Module], None]] = []  # called with each module that `fully_shard` has finished


class UnshardHandle:
    def __init__(self, wait: Callable[[], object]) -> None:
        self._wait = wait

    def wait(self) -> None:
        self._wait()


class FSDPModule:
    """A sharded module is an instance of this and of its own class. With `recurse`, a setting also reaches the
    sharded modules below it. All ranks must make the same calls."""

    _hyper_parallel_state: FSDPState

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """While it is off, backward reduces nothing. The next backward with it on gives the total."""
        for unit in _units(self, recurse):
            unit.options.syncs_gradients = unit.options.all_reduces = bool(requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """The same, for the sum over the replicas of a 2-D mesh alone."""
        for unit in _units(self, recurse):
            unit.options.all_reduces = bool(requires_all_reduce)

    def discard_deferred_gradients(self, *, recurse: bool = True) -> None:
        """Forget the gradients held back by the two settings above. An optimizer's `zero_grad` cannot reach them."""
        for unit in _units(self, recurse):
            unit.params.unsharded_accumulated_grads, unit.params.partial_reduce_outputs = Totals(), Totals()
            DEFERRING.pop(unit, None)
            if unit.late:
                unit.late.held.clear()

    def set_gradient_divide_factor(self, factor: float, *, recurse: bool = True) -> None:
        """What the sum of the ranks' gradients is divided by (default: the size of the mesh)."""
        if not 0 < factor < math.inf:
            raise ValueError(f"The gradient divide factor must be a positive number, not {factor!r}.")
        for unit in _units(self, recurse):
            unit.options.divide_factor = float(factor)
            for state, _, _ in unit.unsharded.sites:
                state.pop(AVERAGED_OVER, None)
        for _, module in named_modules(modules, self) if recurse else ():
            if AVERAGED_OVER in vars(module):  # experts that were left unsharded
                vars(module)[AVERAGED_OVER] = float(factor)

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Accepted for programs written for FSDP2. Here every reduction is a sum, which is scaled apart."""

    def set_all_reduce_hook(self, hook: Callable[[Any], object], *, stream: object = None) -> None:
        """Call `hook` with this unit's reduced gradients, as one flat tensor that it may change in place.

        It runs on the current stream, whatever `stream` is.
        """
        if not callable(hook):
            raise TypeError(f"The hook must be a function of the reduced gradients, not a {type(hook).__name__}.")
        unit_of(self).options.all_reduce_hook = hook

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        for unit in _units(self, recurse):
            unit.options.reshards_after_forward = bool(reshard_after_forward)

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """While it is off, the next forward reuses the weights of backward, unless the shards have changed."""
        for unit in _units(self, recurse):
            unit.options.reshards_after_backward = bool(reshard_after_backward)

    def set_allow_shard_gradients(self, allow: bool, *, recurse: bool = True) -> None:
        """Let a loss use the shards themselves, as an elementwise penalty over `parameters()` does."""
        for unit in _units(self, recurse):
            unit.options.allows_shard_gradients = bool(allow)

    def set_modules_to_forward_prefetch(self, modules: Iterable[FSDPModule]) -> None:
        """What to start gathering when this module's forward begins (default: what came next last time)."""
        unit_of(self).forward_prefetch = list(map(unit_of, modules))

    def set_modules_to_backward_prefetch(self, modules: Iterable[FSDPModule]) -> None:
        """What to start gathering when this module's backward begins (default: what came before it in forward)."""
        unit_of(self).backward_prefetch = list(map(unit_of, modules))

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Accepted for programs written for FSDP2. Here every backward finishes its own work."""

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """Accepted for programs written for FSDP2. Here it changes nothing."""

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather this module's own weights now. They stay until its next forward, or `reshard`."""
        unit = unit_of(self)
        handle = UnshardHandle(unit.unsharded.hold_for_user().wait if unit.parameters else list)
        if async_op:
            return handle
        handle.wait()
        return None

    def reshard(self) -> None:
        """Free this module's own gathered weights."""
        unit_of(self).reshard()

    def hold_weights(self) -> HeldWeights:
        """For pipeline stages, which gather once and reduce once a step."""
        return HeldLeaves(unit_of(self).family)


def make_sharded(module: Module, unit: FSDPParamGroup) -> None:
    vars(module)["_hyper_parallel_state"] = state = FSDPState(unit)
    original: type = type(module)
    object.__setattr__(module, "__class__", _sharded_class(original))
    wrap_forward(module, state, WrapSlot.FSDP)
    for listener in ON_SHARDED:
        listener(module)


def unit_of(module: object) -> FSDPParamGroup:
    return state_of(module).unit


def state_of(module: object) -> FSDPState:
    if not isinstance(module, FSDPModule):
        raise TypeError(f"This {type(module).__name__} is not sharded. Apply fully_shard to it first.")
    return module._hyper_parallel_state


def own_class(kind: type) -> Any:
    """What the class of a sharded module was."""
    return next(base for base in kind.__mro__ if not issubclass(base, FSDPModule))


def units_in(model: Module) -> list[FSDPParamGroup]:
    modules = named_modules(platform_for(model).modules, model)
    families = [unit_of(module).family for _, module in modules if isinstance(module, FSDPModule)]
    return list(dict.fromkeys(unit for family in families for unit in family))


def gathered(model: Module) -> AbstractContextManager[None]:
    """Keep all of a model's weights whole. All ranks enter together, and may then run different forwards.

    Inside, `module.weight` is the whole weight and gradients through it reach the shard. All ranks must still run
    the same number of backward passes.
    """
    return gathering(units_in(model))


def register_fsdp_forward_method(module: Module, method_name: str) -> None:
    """Gather around another method, such as `generate`, as around forward. It ignores a module that is not sharded."""
    if not callable(getattr(module, method_name, None)):
        raise ValueError(f"{type(module).__name__} has no method named {method_name!r}.")
    if isinstance(module, FSDPModule):
        wrap_method(module, method_name, module._hyper_parallel_state, WrapSlot.FSDP)


def _units(module: FSDPModule, recurse: bool) -> list[FSDPParamGroup]:
    return units_in(module) if recurse else [unit_of(module)]


@functools.cache
def _sharded_class(original: type) -> type:
    def zero_grad(self: Any, /, *args: object, **kwargs: object) -> None:
        self.discard_deferred_gradients()
        super(sharded, self).zero_grad(*args, **kwargs)

    @functools.wraps(original.__init__)  # type: ignore[misc]
    def build_plain(self: Any, /, *args: object, **kwargs: object) -> None:
        """`type(model)(...)`, which is how a Sequential slices itself, gives a module that is not sharded."""
        object.__setattr__(self, "__class__", original)
        self.__init__(*args, **kwargs)

    members: dict[str, object] = {"__init__": build_plain}
    if hasattr(original, "zero_grad"):
        members["zero_grad"] = zero_grad
    members["__module__"] = original.__module__  # Hugging Face looks its source up by this
    metaclass: Any = type(original)
    sharded: Any = metaclass(f"FSDP{original.__name__}", (FSDPModule, original), members)
    result: type = sharded
    return result
