"""Where gradients are kept, and how they are summed.

torch's backward leaves them on the parameters, and MindSpore's returns them. A unit may also keep a float32
`main_grad`. Only this module knows which is the case.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from hyper_parallel.core.norms import total_norm
from hyper_parallel.dtensor.dtensor import full_tensor
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.platform import Tensor, get_platform, memory, modules, ops
from hyper_parallel.platform.common.collectives import zeros_like
from hyper_parallel.transport.arrays import HALF_DTYPES

K = TypeVar("K")

# On a module whose weights meet the samples of several ranks: how many. It divides their gradients by that, which with
# fully_shard's own division gives the mean over all ranks. An explicit divide factor is the whole one, and removes it.
AVERAGED_OVER = "_hyper_parallel_averaged_over"
_HELD = "_hyper_parallel_held_grad"


class NoGradientsError(TypeError, ValueError):
    """The gradients had to be passed in."""


def backward_stores_gradients() -> bool:
    return modules.stores_gradients


def accumulate(totals: dict[K, Tensor | None], grads: Mapping[K, Tensor | None]) -> dict[K, Tensor | None]:
    """Add to `totals`, in float32 at least, without writing to any tensor. A total may be the gradient itself."""
    for key, grad in grads.items():
        total = totals.setdefault(key, None)
        if grad is not None:
            totals[key] = summed(total, grad)
    return totals


def summed(total: Tensor | None, grad: Tensor) -> Tensor:
    return widened(grad) if total is None else widened(total) + widened(grad)


def widened(grad: Tensor) -> Tensor:
    grad = memory.contiguous(grad)
    return ops.cast(grad, "float32") if memory.dtype_name(grad) in HALF_DTYPES else grad


def main_grad(parameter: Tensor) -> Tensor | None:
    main: Tensor | None = getattr(parameter, "main_grad", None)
    return main


def stored_gradients(parameters: Sequence[Tensor], advice: str) -> list[Tensor | None]:
    """Each one's `main_grad`, else its `grad`."""
    platform, mains = get_platform(), list(map(main_grad, parameters))
    if not backward_stores_gradients() and all(main is None for main in mains):
        raise NoGradientsError(f"{platform.name} keeps no gradients on parameters. {advice}")
    return [modules.grad(p) if main is None else main for p, main in zip(parameters, mains)]


def clear_gradient(parameter: Tensor) -> None:
    modules.set_grad(parameter, None)
    if main_grad(parameter) is not None:
        cast(Any, parameter).main_grad = None


def store_gradient(parameter: Tensor, grad: Tensor) -> None:
    """Do what backward does with the gradient of a leaf, which may be nothing."""
    if backward_stores_gradients():
        modules.set_grad(parameter, _plus(modules.grad(parameter), grad, parameter))


def hold_gradient(parameter: Tensor, grad: Tensor) -> None:
    """Keep for `take_gradient` what backward has only returned."""
    if not backward_stores_gradients():
        vars(parameter)[_HELD] = _plus(vars(parameter).get(_HELD), grad, parameter)


def take_gradient(parameter: Tensor) -> Tensor | None:
    """What was stored or held. With neither, what the framework would give: None on torch, zeros on MindSpore."""
    grad = vars(parameter).pop(_HELD, None) if (stored := modules.grad(parameter)) is None else stored
    modules.set_grad(parameter, None)
    return zeros_like(parameter) if grad is None and not backward_stores_gradients() else grad


def gradient_places(parameter: Tensor) -> list[Tensor]:
    """The contiguous tensors in which the user will find a gradient, the most exact first."""
    if (grad := modules.grad(parameter)) is not None and not memory.is_contiguous(grad):
        modules.set_grad(parameter, grad := memory.contiguous(grad))
    places = main_grad(parameter), grad, vars(parameter).get(_HELD)
    return list({id(tensor): tensor for tensor in places if tensor is not None}.values())


@contextlib.contextmanager
def changing_gradients(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Around a write in place. One to `.grad` would otherwise count as newer than `main_grad`."""
    mains = [(parameter, main) for parameter in parameters if (main := main_grad(parameter)) is not None]
    yield
    for parameter, main in mains:
        cast(Any, parameter).main_grad = main


def _plus(earlier: Tensor | None, grad: Tensor, parameter: Tensor) -> Tensor:
    """In memory of its own, since clipping scales in place."""
    return ops.cast(memory.copy(grad) if earlier is None else summed(earlier, grad), memory.dtype_name(parameter))


Parameters = Tensor | Iterable[Tensor]

Grads = Tensor | Sequence["Tensor | None"] | None


class Gradients:
    """The gradients of some parameters, wherever the framework keeps them."""

    def __init__(self, parameters: Parameters, grads: Grads, caller: str) -> None:
        is_tensor = memory.is_tensor
        self._all: list[Tensor] = [parameters] if is_tensor(parameters) else list(parameters)  # type: ignore[arg-type]
        self._stored = self._all if grads is None else []
        if grads is None:
            found = stored_gradients(self._all, f"Give {caller} the ones that value_and_grad returned, as grads=.")
        else:
            found = [grads] if is_tensor(grads) else list(grads)  # type: ignore[arg-type]
            _check_match(self._all, found, caller)
        self.pairs = list({id(p): (p, grad) for p, grad in zip(self._all, found)}.values())

    def norm(self, order: float, pp_mesh: DeviceMesh | None) -> Tensor:
        return total_norm(self.pairs, order, pp_mesh)

    def scale(self, factor: Tensor) -> None:
        grads = [grad for _, grad in self.pairs if grad is not None]
        if not backward_stores_gradients():  # autograd may have returned one tensor for two parameters
            grads = list({(memory.storage_key(grad), memory.locate(grad)[-1]): grad for grad in grads}.values())
        with changing_gradients(self._stored):
            memory.scale(grads, factor)


def _check_match(parameters: Sequence[Tensor], grads: Sequence[Tensor | None], caller: str) -> None:
    if len(parameters) != len(grads):
        raise ValueError(f"{caller} got {len(grads)} gradients for {len(parameters)} parameters. Give one for each.")
    shape_of = memory.shape_of
    for index, (parameter, grad) in enumerate(zip(parameters, grads)):
        if grad is not None and tuple(grad.shape) != shape_of(parameter):
            raise ValueError(
                f"{caller}: gradient {index} has shape {tuple(grad.shape)}, but its parameter has shape "
                f"{shape_of(parameter)}. Give the gradients in the order of the parameters."
            )


def full_grad(param: Tensor, grad: Tensor | None = None) -> Tensor | None:
    """A copy of a parameter's whole gradient, or None if it has none. All ranks call it. MindSpore needs `grad`."""
    ((_, found),) = Gradients(param, grad, "full_grad").pairs
    return None if found is None else full_tensor(found, like=param)
