"""The class of a parameter that keeps a float32 `main_grad`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hyper_parallel.platform.torch import private, shards

_KEPT = "_hyper_parallel_main_grad"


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
        shards.mark_gradients([self])


def begin_main_grad(parameter: Tensor) -> Callable[[Tensor], None]:
    if shards.own_class(parameter) is nn.Parameter:
        is_intercepted, parameter.__class__ = isinstance(parameter, shards.Shard), MainGradParameter
        shards.intercept(parameter, is_intercepted)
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
