"""The class of an intercepted tensor: a shard, its gradient, or a copy or view of either."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from hyper_parallel.platform.api.guards import Caller, Layouts
from hyper_parallel.platform.common.backend import MARK, Total, term_of
from hyper_parallel.platform.common.intercepted import Callers, Intercepted
from hyper_parallel.platform.torch import deferred, private

_unguarded = private.disable_subclasses
_CALLERS = Callers(
    {
        **dict.fromkeys(("torch._tensor", "torch.overrides", "torch.functional", "torch.nn.functional", "torch._ops")),
        **dict.fromkeys(("torch._jit_internal", "torch._lowrank", "torch.nn.utils.clip_grad"), Caller.USER),
        **dict.fromkeys(("torch.nn.init", "torch.nn.utils.", "peft."), Caller.INITIALIZER),
        "safetensors.": Caller.SAVER,
        **dict.fromkeys(
            ("torch.distributed.", "torch._dynamo.", "torch._subclasses.", "multiprocessing."), Caller.AWARE
        ),
    }
)
_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag", "shape", "ndim", "nbytes"}  # the others hold no values
# Each norm, with the name of its argument for the order.
_NORMS: dict[Any, str] = {Tensor.norm: "p", torch.norm: "p", torch.linalg.vector_norm: "ord", torch.linalg.norm: "ord"}
_MIXING = ("broadcast", "all_reduce", "all_reduce_coalesced", "reduce")
_BACKWARDS = Tensor.backward, torch.autograd.backward


class Shard(Tensor):
    layouts: ClassVar[Layouts[Tensor]]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _BACKWARDS and (plain := _without_totals(args)):  # the hooks that it runs must stay guarded
            return func(*plain, **kwargs)
        with _unguarded():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            frame = sys._getframe(1)
            if (recorded := deferred.on_whole(func, args, kwargs, frame)) is not NotImplemented:
                return recorded
            if (name := _name(func)) is None:
                return func(*args, **kwargs)
            call = Intercepted(name, func, args, kwargs, frame, _CALLERS.at(frame))
            return _SPECIAL.get(func, _dispatched)(func, call)

    # These are used at every step, and a property costs a fifth of the call above.
    @property
    def grad(self) -> Tensor | None:
        with _unguarded():
            return _GET_GRAD(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        with _unguarded():
            if grad is None:
                return _SET_GRAD(self, None)
            layout = Shard.layouts.of(self)
            if layout and self.shape != grad.shape == Shard.layouts.shape(layout):
                grad = Shard.layouts.cut(grad, layout, self)
            _SET_GRAD(self, grad)
        return Shard.layouts.mark_gradient(grad, self)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """torch has no hook for it."""
        frame = sys._getframe(1)
        with _unguarded():
            data = args[0] if len(args) == 1 and isinstance(args[0], Shard) else self.new_empty(0).set_(*args, **kwargs)
            Shard.layouts.dispatch(Intercepted("data_", _SET_DATA, (self, data), {}, frame, _CALLERS.at(frame)))
        return self

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        with _unguarded():
            return repr(own_class(self)(self.detach(), self.requires_grad) if _is_parameter(self) else self.detach())

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec or (_is_total(self) and not self.ndim) else repr(self)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        with _unguarded():
            return Shard.layouts.dispatch(Intercepted("__deepcopy__", _copy, (self,), {}, None, Caller.USER))

    def __create_write_items__(self, *args: object) -> NoReturn:
        """torch.distributed.checkpoint asks for it. It would take a plain tensor for a replica."""
        raise TypeError(
            "torch.distributed.checkpoint would take this rank's shard for the whole. Use "
            "hyper_parallel.save_checkpoint and load_checkpoint, or StateDictOptions(full_state_dict=True)."
        )

    __create_chunk_list__ = __create_write_items__


_GET_GRAD: Callable[[Tensor], Tensor | None] = vars(private.TensorBase)["grad"].__get__
_SET_GRAD: Callable[[Tensor, Tensor | None], None] = vars(private.TensorBase)["grad"].__set__
_SET_DATA: Callable[[Tensor, Tensor], None] = vars(private.TensorBase)["data"].__set__
OWN_CLASSES: dict[type, type] = {Shard: Tensor}
_shard_classes: dict[type, type | None] = {}


def intercept(tensor: Tensor, is_on: bool) -> None:
    kind = type(tensor)
    if kind is Tensor and is_on:
        tensor.__class__ = Shard
    elif not is_on:
        tensor.__class__ = OWN_CLASSES.get(kind, kind)
    elif kind not in OWN_CLASSES:
        tensor.__class__ = (_shard_classes[kind] if kind in _shard_classes else _shard_class(kind)) or kind


def own_class(tensor: Tensor) -> Any:
    return OWN_CLASSES.get(type(tensor), type(tensor))


def mark_gradients(parameters: Sequence[Tensor]) -> None:
    mark = Shard.layouts.mark_gradient
    with _unguarded():
        for parameter in parameters:
            if type(grad := _GET_GRAD(parameter)) is Tensor:
                mark(grad, parameter)


def _shard_class(own: Any) -> type | None:
    """None for a class with operations of its own, which ours would switch off."""
    is_plain = own.__torch_function__ is nn.Parameter.__torch_function__
    kind = _shard_classes[own] = type(own)(own.__name__, (Shard, own), {}) if is_plain else None
    if kind:
        OWN_CLASSES[kind] = own
        private.foreach_types.append(kind)
    return kind


def _is_parameter(tensor: Tensor) -> bool:
    return issubclass(type(tensor), nn.Parameter)


def _is_total(tensor: object) -> bool:
    return isinstance(getattr(tensor, MARK, None), Total)


def _without_totals(args: Sequence[Any]) -> Sequence[Any]:
    """Empty if they have none."""
    if not any(map(_is_total, private.tree_leaves(args))):
        return ()
    with _unguarded():
        plain: Sequence[Any] = private.tree_map_only(Shard, lambda t: t.view_as(t) if _is_total(t) else t, args)
    return plain


def _copy(tensor: Tensor) -> Tensor:
    values = tensor.detach().clone()
    return nn.Parameter(values, tensor.requires_grad) if _is_parameter(tensor) else values


@functools.lru_cache(4096)
def _name(func: Any) -> str | None:
    name: str = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__", "__delete__"):
        return name.partition(".")[0]
    own = getattr(func.__self__, "__name__", "")
    return own + "_" * (name == "__set__") if own in _PROPERTIES else None


def _dispatched(func: Callable[..., Any], call: Intercepted) -> object:
    if call.name in _MIXING and getattr(func, "__module__", "") == private.C10D:
        distributed = sys.modules[private.C10D]
        ranks = distributed.get_process_group_ranks(call.kwargs.get("group") or distributed.group.WORLD)
        for tensor in call.args[0] if isinstance(call.args[0], list) else call.args[:1]:
            Shard.layouts.refuse_mixing(tensor, ranks, f"torch.distributed.{call.name}")
            if _is_total(tensor):
                _leave_term(tensor, ranks, call.kwargs.get("op"), distributed.ReduceOp)
    return Shard.layouts.dispatch(call)


def _leave_term(total: Tensor, ranks: Sequence[int], op: object, kinds: Any) -> None:
    """Before a collective that works in place."""
    if op is not None and op in (kinds.SUM, kinds.AVG):
        total.detach().copy_(term_of(total, ranks, op == kinds.SUM))
    del vars(total)[MARK]
    intercept(total, False)


def _norm(func: Callable[..., Any], call: Intercepted) -> object:
    (first, *rest), kwargs = call.args or (None,), call.kwargs
    if call.caller is not Caller.AWARE and isinstance(first, Shard) and "out" not in kwargs:
        order = rest[0] if rest else kwargs.get(_NORMS[func])
        is_of_matrix = func is torch.linalg.norm and first.ndim == 2 and order not in (None, "fro")
        is_total = (rest[1] if rest[1:] else kwargs.get("dim")) is None and not is_of_matrix
        if norms := Shard.layouts.norms([first], lambda: [call.run()], _order(order) if is_total else None):
            return norms[0]
    return Shard.layouts.dispatch(call)


def _foreach_norm(func: Callable[..., Any], call: Intercepted) -> object:
    order = _order(call.args[1] if call.args[1:] else call.kwargs.get("ord"))
    if call.is_within("clip_grad_norm_"):
        Shard.layouts.warn_of_stages(call.args[0], "torch's clip_grad_norm_")
    norms = call.caller is not Caller.AWARE and Shard.layouts.norms(call.args[0], call.run, order)
    return norms or Shard.layouts.dispatch(call)


def _order(order: Any) -> float | None:
    """None unless the norm of the whole is that of its parts' norms."""
    order = 2 if order in (None, "fro") else order
    return None if order == "nuc" or not float(order) > 0 else float(order)


def _check_and_unscale(func: Callable[..., Any], call: Intercepted) -> None:
    call.run()
    grads, found = call.args[:2]
    found.copy_(Shard.layouts.any(found, [grad for grad in grads if isinstance(grad, Shard)]))


def _differentiate(func: Callable[..., Any], call: Intercepted) -> object:
    grads: Any = call.run()
    inputs = call.args[1] if call.args[1:] else call.kwargs["inputs"]
    for grad, parameter in zip(grads, inputs) if isinstance(grads, tuple) and call.caller is Caller.USER else ():
        if grad is not None and isinstance(parameter, Shard) and grad.shape == parameter.shape:
            Shard.layouts.mark_gradient(grad, parameter)
    return grads


def _pickle(func: Callable[..., Any], call: Intercepted) -> object:
    """The whole of a copy, without our mark. On its way to another process, it stays the part."""
    whole = Intercepted("__reduce_ex__", _reduce, call.args, {}, None, call.caller)
    return Shard.layouts.dispatch(whole)


def _reduce(tensor: Tensor, protocol: Any) -> object:
    return tensor.detach().requires_grad_(tensor.requires_grad).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


_SPECIAL: dict[Any, Callable[[Callable[..., Any], Intercepted], object]] = {
    **dict.fromkeys(_NORMS, _norm),
    private.foreach_norm: _foreach_norm,
    private.check_and_unscale_: _check_and_unscale,
    torch.autograd.grad: _differentiate,
    Tensor.__reduce_ex__: _pickle,
}
