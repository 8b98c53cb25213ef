"""Reads and clips the gradients of a model that is split over ranks in any way."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from hyper_parallel.dtensor import DeviceMesh, full_tensor
from hyper_parallel.dtensor.norms import total_norm
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor

Parameters = Tensor | Iterable[Tensor]
Grads = Tensor | Sequence["Tensor | None"] | None


class Gradients:
    """The gradients of some parameters, wherever the framework keeps them."""

    def __init__(self, parameters: Parameters, grads: Grads, caller: str) -> None:
        platform = get_platform()
        is_tensor = platform.memory.is_tensor
        self._all: list[Tensor] = [parameters] if is_tensor(parameters) else list(parameters)  # type: ignore[arg-type]
        self._mains: list[tuple[Tensor, Tensor]] = []
        found: list[Tensor | None]
        if grads is not None:
            found = [grads] if is_tensor(grads) else list(grads)  # type: ignore[arg-type]
            _check_match(self._all, found, caller)
        else:
            mains: list[Tensor | None] = [getattr(parameter, "main_grad", None) for parameter in self._all]
            self._mains = [(parameter, main) for parameter, main in zip(self._all, mains) if main is not None]
            if not (platform.modules.stores_gradients or self._mains):
                raise TypeError(
                    f"{platform.name} keeps no gradients on parameters. Give {caller} the ones that value_and_grad "
                    "returned, as grads=."
                )
            found = [platform.modules.grad(p) if main is None else main for p, main in zip(self._all, mains)]
        self.pairs = list({id(p): (p, grad) for p, grad in zip(self._all, found)}.values())

    def norm(self, order: float, pp_mesh: DeviceMesh | None) -> Tensor:
        return total_norm(self.pairs, order, pp_mesh)

    def scale(self, factor: Tensor) -> None:
        platform = get_platform()
        memory = platform.memory
        grads = [grad for _, grad in self.pairs if grad is not None]
        if not platform.modules.stores_gradients:  # autograd may have returned one tensor for two parameters
            grads = list({(memory.storage_key(grad), memory.locate(grad)[-1]): grad for grad in grads}.values())
        memory.scale(grads, factor)
        for parameter, main in self._mains:
            parameter.main_grad = main  # type: ignore[attr-defined]


def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    grads: Grads = None,
    pp_mesh: DeviceMesh | None = None,
) -> Tensor:
    """Scale gradients in place so that their norm over all ranks is at most `max_norm`, and return it as it was.

    All ranks call it. Replicated values count once, and padding never. `grads` holds one gradient per parameter;
    MindSpore needs it. With `pp_mesh`, the norm is over all pipeline stages. `foreach` is ignored.
    """
    if not (float(max_norm) >= 0 and float(norm_type) > 0):
        raise ValueError(f"max_norm must not be negative and norm_type must be positive: {max_norm}, {norm_type}.")
    gradients = Gradients(parameters, grads, "clip_grad_norm_")
    norm = gradients.norm(float(norm_type), pp_mesh)
    if error_if_nonfinite and not math.isfinite(float(norm)):
        raise RuntimeError(f"The norm of the gradients is {float(norm)}, so they cannot be clipped.")
    if max_norm != math.inf:
        gradients.scale(get_platform().ops.clamp_max((norm + 1e-6) ** -1.0 * float(max_norm), 1.0))
    return norm


def all_finite(parameters: Parameters, *, grads: Grads = None, pp_mesh: DeviceMesh | None = None) -> bool:
    """Whether no gradient on any rank holds an infinity or NaN. All ranks call it, and get the same answer."""
    return math.isfinite(float(Gradients(parameters, grads, "all_finite").norm(math.inf, pp_mesh)))


def full_grad(param: Tensor, grad: Tensor | None = None) -> Tensor | None:
    """A copy of a parameter's whole gradient, or None if it has none. All ranks call it. MindSpore needs `grad`."""
    ((_, found),) = Gradients(param, grad, "full_grad").pairs
    return None if found is None else full_tensor(found, like=param)


def _check_match(parameters: Sequence[Tensor], grads: Sequence[Tensor | None], caller: str) -> None:
    if len(parameters) != len(grads):
        raise ValueError(f"{caller} got {len(grads)} gradients for {len(parameters)} parameters. Give one for each.")
    shape_of = get_platform().memory.shape_of
    for index, (parameter, grad) in enumerate(zip(parameters, grads)):
        if grad is not None and tuple(grad.shape) != shape_of(parameter):
            raise ValueError(
                f"{caller}: gradient {index} has shape {tuple(grad.shape)}, but its parameter has shape "
                f"{shape_of(parameter)}. Give the gradients in the order of the parameters."
            )
