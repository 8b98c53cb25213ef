"""The classes of a shard's `.grad`, and of a parameter that keeps a float32 `main_grad`.

The first makes `clip_grad_norm_`, `grad.norm()` and `GradScaler` cover all ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hyper_parallel.platform.api.guards import Layouts
from hyper_parallel.platform.torch import private

_LAYOUT = "_hyper_parallel_grad_layout"
# Each norm, with the name of its argument for the order.
_NORMS: dict[Any, str] = {Tensor.norm: "p", torch.norm: "p", torch.linalg.vector_norm: "ord", torch.linalg.norm: "ord"}
# What people call on the way to a norm.
_STILL_A_SHARD = {"detach", "clone", "contiguous", "float", "double", "to", "cpu", "abs", "flatten", "view", "reshape"}
# And what they put back, as in `p.grad = p.grad / n`, before they clip.
_ELEMENTWISE = {"mul", "__rmul__", "div", "true_divide", "add", "__radd__", "sub", "neg", "clamp", "clip", "nan_to_num"}
_KEPT = "_hyper_parallel_main_grad"


class ShardGrad(Tensor):
    layouts: ClassVar[Layouts[Tensor]]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        with private.disable_subclasses():
            result = func(*args, **kwargs)
            first = args[0] if args else None
            if func in _NORMS and isinstance(first, cls):
                return _whole_norms([first], [result], _order(func, first, args[1:], kwargs, result))[0]
            if func is private.foreach_norm and first:
                return _whole_norms(first, result, _checked_order(args[1] if args[1:] else kwargs.get("ord", 2)))
            if func is private.check_and_unscale_ and first:
                args[1].copy_(cls.layouts.any(args[1], [vars(g)[_LAYOUT] for g in first if isinstance(g, cls)]))
            elif type(result) is Tensor and isinstance(first, cls):
                name = _name(func)
                if name in _STILL_A_SHARD or name == "data" or (name in _ELEMENTWISE and result.shape == first.shape):
                    _mark(result, vars(first)[_LAYOUT])
        return result

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


def mark(parameters: Sequence[Tensor]) -> None:
    with private.disable_subclasses():
        for parameter in parameters:
            grad = parameter.grad
            if type(grad) is Tensor:
                _mark(grad, ShardGrad.layouts.of(parameter))


def _mark(tensor: Tensor, layout: object) -> None:
    tensor.__dict__[_LAYOUT] = layout
    tensor.__class__ = ShardGrad


def _name(func: object) -> str:
    name: str = getattr(func, "__name__", "")
    return getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else name


def _whole_norms(tensors: Sequence[Tensor], local: Sequence[Tensor], order: float) -> list[Tensor]:
    norms = list(local)
    split = [i for i, tensor in enumerate(tensors) if isinstance(tensor, ShardGrad)]
    wholes = ShardGrad.layouts.norms([norms[i] for i in split], [vars(tensors[i])[_LAYOUT] for i in split], order)
    for i, whole in zip(split, wholes):
        norms[i] = whole.reshape(norms[i].shape)
    return norms


def _order(func: object, grad: Tensor, args: Sequence[object], kwargs: dict[str, object], result: Tensor) -> float:
    order = args[0] if args else kwargs.get(_NORMS[func])
    dim = args[1] if args[1:] else kwargs.get("dim")
    is_of_matrix = func is torch.linalg.norm and grad.ndim == 2 and order not in (None, "fro")
    return _checked_order(0 if is_of_matrix or dim is not None or result.numel() != 1 else order)


def _checked_order(order: Any) -> float:
    order = 2 if order in (None, "fro") else order
    if order == "nuc" or not float(order) > 0:
        raise RuntimeError(
            "A shard's gradient has only norms of positive order over all its elements. Take any other norm of "
            "hyper_parallel.full_grad(parameter)."
        )
    return float(order)


class MainGradParameter(nn.Parameter):
    """`.grad` stays the one that counts. So `zero_grad` clears both, any optimizer steps on the accumulated values, and
    a change to `.grad` that we did not make is taken over."""

    @property
    def main_grad(self) -> Tensor | None:
        grad = self.grad
        with private.disable_subclasses():
            if grad is None or grad.element_size() >= 4:
                return grad
            # It is kept on the gradient, and so is freed with it.
            main, version = vars(grad).get(_KEPT, (None, None))
            if version != private.version(grad):
                main = grad.float()
                vars(grad)[_KEPT] = main, private.version(grad)
        result: Tensor = main
        return result

    @main_grad.setter
    def main_grad(self, main: Tensor | None) -> None:
        if main is None or main.dtype == self.dtype:
            self.grad = main
        else:
            with torch.no_grad(), private.disable_subclasses():
                grad = self.grad = main.to(self.dtype)
                vars(grad)[_KEPT] = main, private.version(grad)
        mark([self])


def begin_main_grad(parameter: Tensor) -> Callable[[Tensor], None]:
    if type(parameter) is nn.Parameter:
        parameter.__class__ = MainGradParameter
    assert isinstance(parameter, MainGradParameter), "a subclass of Parameter cannot keep a main_grad"
    earlier, stamp = parameter.main_grad, _stamp(parameter)

    def add(grad: Tensor) -> None:
        # torch.autograd.grad stores nothing, and a float32 `.grad` is its own original.
        if parameter.element_size() < 4 and _stamp(parameter) != stamp:
            parameter.main_grad = grad if earlier is None else earlier + grad

    return add


def _stamp(parameter: Tensor) -> tuple[int, int] | None:
    with private.disable_subclasses():
        return None if parameter.grad is None else (id(parameter.grad), private.version(parameter.grad))
